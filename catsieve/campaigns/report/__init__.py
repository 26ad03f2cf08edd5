"""A campaign as one HTML page. Each section has a module that builds it from `ReportData`."""
