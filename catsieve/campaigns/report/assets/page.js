// Draws each block when it nears the viewport, so that a long report opens at once.

const RENDERERS = {
  plot: (_, plot, view) => drawPlot(plot, view.data, view.layout),
  map: drawFeatureMap,
  structure: drawStructure,
  grid: drawDataGrid,
};
const PNG_SCALE = 3; // gives a half-width figure 300 dpi at a width of 14 cm

function downloadFigure(plot, title, format) {
  const filename = title.match(/[\p{L}\p{N}]+/gu).join("-").slice(0, 100);
  const scale = format === "png" ? PNG_SCALE : 1;
  Plotly.downloadImage(plot, { format, filename, scale, width: plot.clientWidth, height: plot.clientHeight });
}

async function initializeBlock(block) {
  if (block.dataset.state) return;
  const views = JSON.parse(block.querySelector("script").textContent);
  const plot = block.querySelector(".plot");
  const menu = block.querySelector(".view");

  async function drawSelectedView() {
    block.dataset.state = "drawing";
    await RENDERERS[block.dataset.kind](block, plot, views[menu.selectedIndex]);
    block.dataset.state = "drawn";
  }

  for (const select of block.querySelectorAll("select")) select.onchange = drawSelectedView;
  for (const button of block.querySelectorAll("[data-format]")) {
    button.onclick = () => downloadFigure(plot, `${block.dataset.title} ${menu.value}`, button.dataset.format);
  }
  await drawSelectedView();
}

const blocks = document.querySelectorAll("[data-kind]");
const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => initializeBlock(entry.target)),
  { rootMargin: "300px" },
);
blocks.forEach((block) => observer.observe(block));
addEventListener("beforeprint", () => blocks.forEach(initializeBlock));
