// The table of tensors. Names from dumps reach the page only as textContent.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

/** Columns of equal length, as a list of objects. */
function records(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, at) => Object.fromEntries(names.map((name) => [name, columns[name][at]])));
}

function brief(value, digits = 3) {
  const number = Number(value);
  if (value === null || !Number.isFinite(number)) return value ?? "";
  return number !== 0 && Math.abs(number) < 1e-3 ? number.toExponential(digits - 1) : +number.toPrecision(digits);
}

const searchTable = (() => {
  const PAGE = 200;
  const DIGITS = { step: 15, rank: 15, rel_l2: 3, limit_rel_l2: 3, local_rel_l2: 3, local_ratio: 3, cosine: 7, max_abs_err: 3 };
  const [table, search, count, more] = ["table", "search", "count", "more"].map((id) => document.getElementById(id));
  const names = Object.keys(data.table);
  const rows = records(data.table);
  const collator = new Intl.Collator("en", { numeric: true });
  let shown = PAGE;

  for (const row of rows) {
    row.shape &&= `[${row.shape.join(", ")}]`;
    row.words = [row.name, row.status, row.failed_check, row.allowance, row.dtype, row.reason].join(" ").toLowerCase();
  }

  function draw() {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = rows.filter((row) => words.every((word) => row.words.includes(word)));
    table.tBodies[0].replaceChildren(...found.slice(0, shown).map(line));
    count.value = `${found.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
    more.hidden = found.length <= shown;
  }

  function line(row) {
    const element = Object.assign(document.createElement("tr"), { className: row.status });
    for (const name of names) {
      const textContent = name in DIGITS ? brief(row[name], DIGITS[name]) : row[name];
      Object.assign(element.insertCell(), { textContent, className: name in DIGITS ? "number" : name });
    }
    return element;
  }

  /** What was not computed goes last either way; NaN counts as the largest number. */
  function sort(name, heading) {
    const before = heading.ariaSort ?? (name in DIGITS ? "ascending" : "descending");
    for (const cell of heading.parentNode.cells) cell.ariaSort = null;
    heading.ariaSort = before === "ascending" ? "descending" : "ascending";
    const size = (value) => (value === "NaN" ? Infinity : Number(value));
    const compare = name in DIGITS ? (a, b) => size(a) - size(b) || 0 : collator.compare;
    const sign = before === "ascending" ? -1 : 1;
    rows.sort((a, b) => (a[name] === null) - (b[name] === null) || sign * compare(a[name], b[name]));
    draw();
  }

  function find(text) {
    [search.value, shown] = [text, PAGE];
    draw();
  }

  for (const name of names) {
    const heading = Object.assign(document.createElement("th"), { className: name in DIGITS ? "number" : "" });
    heading.append(Object.assign(document.createElement("button"), { textContent: name }));
    heading.onclick = () => sort(name, heading);
    table.tHead.rows[0].append(heading);
  }
  search.oninput = () => find(search.value);
  more.onclick = () => {
    shown += 5 * PAGE;
    draw();
  };
  draw();

  return (text) => {
    find(text);
    search.scrollIntoView({ behavior: "smooth" });
  };
})();
