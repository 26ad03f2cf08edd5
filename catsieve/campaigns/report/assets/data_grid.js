// Sorts and filters all rows of a packed table, and renders one page of them.

const PAGE_SIZE = 25;
const COMPARISONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
  "=": (a, b) => a === b,
  "!=": (a, b) => a !== b,
};

// Returns the columns, whose `values` are numbers or indices into `levels`, with NaN where missing.
async function unpackTable(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const columns = await new Response(stream).json();
  for (const column of columns) {
    const scale = 10 ** (column.digits ?? 0);
    const missingValue = column.levels ? -1 : null;
    column.values = Float64Array.from(column.values, (value) => (value === missingValue ? NaN : value / scale));
  }
  return columns;
}

// Returns a predicate on indices into `levels`.
function parseTextFilter(levels, filterText) {
  const query = filterText.toLowerCase();
  const [, operator, operand] = query.match(/^(!?=)\s*(.*)/) ?? [];
  const isMatch = (text) => (operator ? COMPARISONS[operator](text, operand) : text.includes(query));
  const matches = levels.map((level) => isMatch(level.toLowerCase()));
  return (index) => matches[index] ?? isMatch("");
}

// Returns a predicate on numbers, or null if `filterText` cannot be parsed.
function parseNumberFilter(filterText) {
  const predicates = [];
  const pattern = /([<>!]=|[<>=])?\s*([-+]?(?:\d+\.?\d*|\.\d+))/g;
  const remainder = filterText.replaceAll("−", "-").replace(pattern, (_, operator, operand) => {
    predicates.push((value) => COMPARISONS[operator ?? "="](value, Number(operand)));
    return "";
  });
  if (/[^\s,]/.test(remainder)) return null;
  return (value) => !Number.isNaN(value) && predicates.every((predicate) => predicate(value));
}

function createCell(column, row, isCalculated) {
  const value = column.values[row];
  if (Number.isNaN(value)) return createElement("td", {});
  if (column.levels) return createElement("td", { title: column.levels[value] }, column.levels[value]);
  const isPrediction = /^predicted|sigma$/.test(column.name) && !isCalculated;
  return createElement("td", { className: isPrediction ? "number predicted" : "number" }, value.toFixed(column.digits));
}

async function drawDataGrid(block, _, packed) {
  const columns = await unpackTable(packed);
  const sigmaColumn = columns.find((column) => column.name === "sigma");
  const previousButton = block.querySelector(".previous");
  const nextButton = block.querySelector(".next");
  let sortedRows = Array.from(columns[0].values.keys());
  let matchingRows = sortedRows;
  let offset = 0;

  function createRow(row) {
    const isCalculated = sigmaColumn?.values[row] === 0;
    return createElement("tr", {}, ...columns.map((column) => createCell(column, row, isCalculated)));
  }

  function renderPage(newOffset) {
    offset = newOffset;
    const rows = matchingRows.slice(offset, offset + PAGE_SIZE);
    const range = `Rows ${offset + 1} to ${offset + rows.length} of ${matchingRows.length.toLocaleString("en")}`;
    block.querySelector("tbody").replaceChildren(...rows.map(createRow));
    block.querySelector(".count").textContent = rows.length ? range : "No row matches";
    previousButton.disabled = offset === 0;
    nextButton.disabled = offset + PAGE_SIZE >= matchingRows.length;
  }

  function applyFilters() {
    matchingRows = sortedRows;
    for (const column of columns) {
      const text = column.input.value.trim();
      const predicate = text && (column.levels ? parseTextFilter(column.levels, text) : parseNumberFilter(text));
      column.input.setAttribute("aria-invalid", predicate === null);
      if (text) matchingRows = predicate ? matchingRows.filter((row) => predicate(column.values[row])) : [];
    }
    renderPage(0);
  }

  // Missing values come last in either direction.
  function sortByColumn({ values, heading }) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const column of columns) column.heading.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const missingRows = sortedRows.filter((row) => Number.isNaN(values[row]));
    const presentRows = sortedRows.filter((row) => !Number.isNaN(values[row]));
    sortedRows = presentRows.sort((a, b) => sign * (values[a] - values[b])).concat(missingRows);
    applyFilters();
  }

  for (const column of columns) {
    const ariaLabel = `Filter ${column.name}`;
    column.input = createElement("input", { oninput: applyFilters, size: 4, ariaLabel, spellcheck: false });
    const button = createElement("button", { onclick: () => sortByColumn(column) }, column.name);
    column.heading = createElement("th", { className: column.levels ? "" : "number" }, button, column.input);
  }
  const headings = columns.map((column) => column.heading);
  block.querySelector("thead").replaceChildren(createElement("tr", {}, ...headings));
  previousButton.onclick = () => renderPage(offset - PAGE_SIZE);
  nextButton.onclick = () => renderPage(offset + PAGE_SIZE);
  renderPage(0);
}
