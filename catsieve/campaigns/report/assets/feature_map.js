// Draws the feature map, and summarizes the candidates in its selected region.

const MAX_FREQUENCY_BAR_COUNT = 6;

// Labels were escaped for Plotly, and the panel shows them as plain text.
function unescapeHtml(text) {
  return text.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

// Returns one bar for each of the most frequent `values`, and one for the rest.
function createFrequencyBars(values) {
  const groups = Map.groupBy(values, (value) => value);
  const counts = [...groups].map(([value, members]) => [value, members.length]).sort((a, b) => b[1] - a[1]);
  if (counts.length > MAX_FREQUENCY_BAR_COUNT) {
    const rest = counts.splice(MAX_FREQUENCY_BAR_COUNT - 1);
    counts.push([`${rest.length} others`, rest.reduce((sum, [, count]) => sum + count, 0)]);
  }
  return counts.map(([value, count]) => {
    const text = unescapeHtml(value);
    const label = createElement("span", { title: text }, text);
    const bar = createElement("i", { style: `width: ${(100 * count) / values.length}%` });
    return createElement("div", { className: "frequency" }, label, bar, createElement("span", {}, count));
  });
}

async function drawFeatureMap(figure, plot, view) {
  const allRows = view.data.flatMap((trace) => trace.customdata ?? []);

  function summarizeSelection(selectedRows) {
    const rows = selectedRows ?? allRows;
    const heading = selectedRows ? `${rows.length} of ${allRows.length} selected` : `All ${rows.length} candidates`;
    const hint = selectedRows ? "Double-click the map to clear." : "Drag around a region to see what it holds.";
    const summaries = view.attributeNames.flatMap((name, index) => [
      createElement("h4", {}, name),
      ...createFrequencyBars(rows.map((row) => row[index])),
    ]);
    const panel = figure.querySelector(".region");
    panel.replaceChildren(createElement("strong", {}, heading), createElement("p", {}, hint), ...summaries);
  }

  summarizeSelection(null);
  await drawPlot(plot, view.data, view.layout, ["lasso2d", "select2d", "zoom2d", "resetScale2d"]);
  plot.on("plotly_selected", (event) => {
    summarizeSelection(event?.points.length ? event.points.map((point) => point.customdata) : null);
  });
  plot.on("plotly_deselect", () => summarizeSelection(null));
}
