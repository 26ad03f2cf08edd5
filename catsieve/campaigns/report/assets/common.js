"use strict";

const PLOT_TEMPLATE = JSON.parse(document.getElementById("plot-template").textContent);

// String children become text nodes, so a user's text is never parsed as markup.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The buttons are listed because Plotly's default set offers to upload the figure.
function drawPlot(plot, traces, layout, buttons = ["zoom2d", "pan2d", "resetScale2d"]) {
  plot.style.height = `${layout.height}px`;
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [buttons] };
  return Plotly.react(plot, traces, { ...layout, template: PLOT_TEMPLATE }, config);
}
