// The charts. Plotly reads tags in any text it is given, so every name goes through `literal`.
"use strict";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const literal = (text) => String(text).replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const isFault = (row) => row.status === "fault" || row.status === "shape_mismatch";
const pluck = (rows, name) => rows.map((row) => row[name]);
const opAxis = () => ({
  title: { text: "op" }, range: [-0.5, data.places - 0.5], zeroline: false, showgrid: false,
  tickformat: ",d", dtick: data.places < 12 ? 1 : undefined,
});

/** A log axis has no place for 0 or infinity, so they are drawn at its ends. */
function logScale(values) {
  const logs = values.map(Number).filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const high = logs.length ? Math.max(...logs) + 0.4 : 0;
  const low = logs.length ? Math.max(Math.min(...logs) - 0.4, high - 16) : -8;
  const log = (value) => (value === null || value === "NaN" ? high : Math.min(Math.max(Math.log10(value), low), high));
  const range = [low - (high - low) / 25, high + (high - low) / 25];
  const axis = { type: "log", range, exponentformat: "e", dtick: high - low > 1.5 ? Math.ceil((high - low) / 8) : "D2" };
  return { low, high, log, at: (value) => 10 ** log(value), axis: { ...axis, title: { text: "relative L2 error" } } };
}

function describe(row, name) {
  const where = `step ${row.step}` + (row.rank === null ? "" : `, rank ${row.rank}`);
  const error = row.error === null ? "" : `: error ${brief(row.error)}` + (row.limit ? `, limit ${brief(row.limit)}` : "");
  return `<b>${literal(name)}</b><br>${where}<br>${row.status}${error}`;
}

function stepMarks() {
  const steps = records(data.steps);
  return (steps.length > 1 && steps.length <= 16 ? steps : []).map(({ step, place }) => ({
    type: "line", x0: place - 0.5, x1: place - 0.5, yref: "paper", y0: 0, y1: 1,
    line: { color: colour("faint"), width: 1, dash: "dot" },
    label: { text: ` step ${step}`, textangle: 0, textposition: "end", xanchor: "left", yanchor: "top", font: { size: 11 } },
  }));
}

async function plot(id, traces, layout) {
  const chart = await Plotly.newPlot(id, traces.map((trace) => ({ hoverinfo: "text", ...trace })), {
    font: { family: getComputedStyle(document.body).fontFamily, color: colour("ink") },
    margin: { l: 70, r: 90, t: 28, b: 42, autoexpand: false },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { align: "left", bgcolor: "white" },
    showlegend: true,
    ...layout,
  }, { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] });
  chart.on("plotly_click", ({ points: [point] }) => point.customdata && searchTable(point.customdata));
}

function drawOrder() {
  const own = records(data.own);
  const recomputed = new Set(pluck(own, "name"));
  const rows = records(data.order).filter((row) => row.error !== null || !recomputed.has(row.name));
  const limited = rows.filter((row) => row.limit !== null);
  const scale = logScale([...pluck(rows, "error"), ...pluck(limited, "limit"), ...pluck(own, "error")]);
  const size = rows.length > 300 ? 4 : 7;
  const points = (name, chosen, marker) => ({
    name, mode: "markers", marker: { size, ...marker }, cliponaxis: false,
    x: pluck(chosen, "place"), y: pluck(chosen, "error").map(scale.at),
    hovertext: chosen.map((row) => describe(row, row.name)), customdata: pluck(chosen, "name"),
  });
  const ownPoints = (name, chosen, marker) => ({
    ...points(name, chosen, marker),
    hovertext: chosen.map((row) => `<b>${literal(row.name)}</b><br>${literal(row.formula)}<br>own error ${brief(row.error)}, ${brief(row.ratio)} times its rounding`),
  });
  const withStatus = (status) => rows.filter((row) => row.status === status);
  const edged = limited.length ? [{ ...limited[0], place: -1 }, ...limited, { ...limited.at(-1), place: data.places }] : [];
  const band = {
    name: "noise band", mode: "lines", x: pluck(edged, "place"), y: pluck(edged, "limit").map(scale.at), hoverinfo: "skip",
    fill: "tozeroy", fillcolor: "rgba(26, 127, 75, 0.12)", line: { color: "rgba(26, 127, 75, 0.5)", width: 1, shape: "hvh" },
  };
  return plot("order", [
    band,
    points("identical", withStatus("identical"), { color: colour("faint"), symbol: "circle-open" }),
    points("within noise", withStatus("ok"), { color: colour("ok") }),
    points("inherited", withStatus("inherited"), { color: colour("inherited") }),
    ownPoints("own error", own.filter((row) => !row.is_fault), { color: colour("ink"), symbol: "diamond-open" }),
    ownPoints("own error, at fault", own.filter((row) => row.is_fault), { color: colour("fail"), symbol: "diamond", size: size + 4 }),
    points("fault", rows.filter(isFault), { color: colour("fail"), symbol: "x", size: size + 6 }),
  ], { height: 290, xaxis: opAxis(), yaxis: scale.axis, shapes: stepMarks() });
}

function drawHeat() {
  const cells = records(data.heat);
  const width = data.widths.heat;
  const bands = [...new Set(data.heat.band)];
  const x = Array.from({ length: Math.ceil(data.places / width) }, (_, column) => (column + 0.5) * width - 0.5);
  const grid = () => bands.map(() => x.map(() => null));
  const [z, hovertext, customdata] = [grid(), grid(), grid()];
  const scale = logScale([...data.heat.error, 0.01, 0.4]); // so that mere noise is never drawn hot
  for (const cell of cells) {
    const row = bands.indexOf(cell.band);
    z[row][cell.column] = cell.status === "identical" ? scale.low : cell.error === null ? null : scale.log(cell.error);
    hovertext[row][cell.column] = describe(cell, cell.op);
    customdata[row][cell.column] = cell.op;
  }
  const label = (band) => data.heat.first_rank[data.heat.band.indexOf(band)] ?? "all";
  const ticks = [...bands.keys()].filter((row) => row % Math.ceil(bands.length / 16) === 0);
  const powers = Array.from({ length: 17 }, (_, below) => Math.floor(scale.high) - below * Math.ceil((scale.high - scale.low) / 5));
  const faults = cells.filter(isFault);
  return plot("heat", [
    {
      type: "heatmap", x, z, hovertext, customdata, zmin: scale.low, zmax: scale.high, ygap: bands.length <= 16 ? 1 : 0,
      colorscale: [[0, "#f3f8fd"], [0.35, "#a9cdea"], [0.7, "#f7c566"], [1, "#d9542b"]],
      colorbar: { thickness: 12, outlinewidth: 0, ypad: 0, tickvals: powers, ticktext: powers.map((power) => `1e${power}`) },
    },
    {
      mode: "markers", x: faults.map((cell) => x[cell.column]), y: faults.map((cell) => bands.indexOf(cell.band)),
      marker: { symbol: "x", size: 11, color: colour("ink"), line: { color: "white", width: 1 } },
      hovertext: faults.map((cell) => describe(cell, cell.op)), customdata: pluck(faults, "op"),
    },
  ], {
    height: 70 + Math.min(Math.max(26 * bands.length, 70), 384), showlegend: false, plot_bgcolor: "#c4c9d0", shapes: stepMarks(),
    xaxis: opAxis(),
    yaxis: {
      title: { text: "rank" }, range: [bands.length - 0.5, -0.5], showgrid: false, zeroline: false,
      tickvals: ticks, ticktext: ticks.map((row) => String(label(bands[row]))),
    },
  });
}

function drawTokens() {
  const rows = records(data.tokens);
  const scale = logScale([...data.tokens.kl, ...data.tokens.gap]);
  const hover = (row) => `<b>position ${row.position}${row.last > row.position ? ` to ${row.last}` : ""}</b>, ${row.tokens} tokens`
    + (row.kl === null ? "" : `<br>KL ${brief(row.kl)}, at most ${brief(row.worst_kl)}<br>${row.flips} with another top token`)
    + (row.gap === null ? "" : `<br>gap in log-probability ${brief(row.gap)}`);
  const series = (label, name, chosen, style) => {
    const known = chosen.filter((row) => row[name] !== null);
    return { name: label, x: pluck(known, "position"), y: pluck(known, name).map(scale.at), hovertext: known.map(hover), ...style };
  };
  const line = (name) => ({ mode: "lines+markers", line: { color: colour(name), width: 1.5 }, marker: { size: 4 } });
  return plot("tokens", [
    series("KL", "kl", rows, line("ok")),
    series("gap in log-probability", "gap", rows, line("inherited")),
    series("another top token", "kl", rows.filter((row) => row.flips), { mode: "markers", marker: { symbol: "x", size: 8, color: colour("ink") } }),
  ], {
    height: 240, yaxis: { ...scale.axis, title: { text: "nats" } },
    xaxis: { title: { text: "position" }, zeroline: false, showgrid: false, tickformat: ",d" },
  });
}

function drawTrend() {
  const runs = records(data.trend).map((run, place) => ({ ...run, place }));
  const scale = logScale(["largest", "typical", "of_op"].flatMap((name) => data.trend[name]));
  const hover = (run, name) => `<b>${run.verdict}</b> ${run.started_at}<br>run ${run.run_id}<br>error ${brief(run[name] ?? 0)}`;
  const series = (label, name, chosen, style) => ({
    name: label, x: pluck(chosen, "place"), y: chosen.map((run) => scale.at(run[name] ?? 0)),
    hovertext: chosen.map((run) => hover(run, name)), mode: "lines", ...style,
  });
  const verdicts = [["pass", "circle"], ["fail", "x"], ["incomplete", "diamond"]].map(([verdict, symbol]) =>
    series(verdict, "largest", runs.filter((run) => run.verdict === verdict), {
      mode: "markers", marker: { size: 10, symbol, color: colour(verdict) },
    }));
  const ticks = runs.filter((run) => (runs.length - 1 - run.place) % Math.ceil(runs.length / 8) === 0);
  const ofOp = runs.at(-1).of_op === null ? [] : runs.filter((run) => run.of_op !== null);
  return plot("trend", [
    series("largest error", "largest", runs, { line: { color: colour("faint"), width: 1.5 } }),
    series("geometric mean over ops", "typical", runs, { line: { color: colour("ok"), width: 1.5 } }),
    series("the op of the first fault", "of_op", ofOp, { line: { color: colour("fail"), width: 1.5, dash: "dot" } }),
    ...verdicts,
  ], {
    height: 240, yaxis: scale.axis,
    xaxis: { tickvals: pluck(ticks, "place"), ticktext: pluck(ticks, "started_at"), zeroline: false },
  });
}

/** Draw one grid of a faulty tensor: a leading axis by the last. */
function drawGrid(grid) {
  const span = (start, step, size) => (step === 1 ? `${start}` : `${start}:${Math.min(start + step, size)}`);
  const cells = grid.cells.map(([row, column, nans, infs, error, largest]) => {
    const index = Array(Math.max(grid.shape.length, grid.column_axis + 1)).fill(":");
    if (grid.row_axis !== null) index[grid.row_axis] = span(row, grid.row_step, grid.height);
    index[grid.column_axis] = span(column, grid.column_step, grid.width);
    const place = { y: Math.floor(row / grid.row_step), x: Math.floor(column / grid.column_step), index: `[${index.join(", ")}]` };
    return { ...place, nans, infs, error, largest };
  });
  const edges = (step, size) => Array.from({ length: Math.ceil(size / step) + 1 }, (_, at) => Math.min(at * step, size) - 0.5);
  const [x, y] = [edges(grid.column_step, grid.width), edges(grid.row_step, grid.height)];
  const [z, hovertext] = [0, 1].map(() => y.slice(1).map(() => x.slice(1).map(() => null)));
  const sorted = [...cells].sort((a, b) => b.error - a.error);
  const broken = cells.filter((cell) => cell.nans + cell.infs);
  // Noise is drawn pale, and an error that is the same everywhere dark.
  const limit = Number(grid.limit) > 0 && Number(grid.limit) < Infinity ? Number(grid.limit) : 0;
  const high = Math.log10(Math.max(sorted[0].error, broken.length ? 10 * limit : 0) || 1);
  const low = Math.max(Math.min(Math.log10(limit / 3), high - 1), high - 3);
  for (const cell of cells) {
    z[cell.y][cell.x] = Math.max(Math.log10(cell.error), low);
    hovertext[cell.y][cell.x] = `<b>${cell.index}</b><br>error ${brief(cell.error)}<br>largest difference ${brief(cell.largest)}`
      + (cell.nans + cell.infs ? `<br>${cell.nans} NaN, ${cell.infs} Inf` : "");
  }
  const total = (name) => broken.reduce((sum, cell) => sum + cell[name], 0).toLocaleString("en");
  document.getElementById("cells").textContent = [
    broken.length && `Crosses mark ${total("nans")} NaN and ${total("infs")} Inf, the first in ${broken[0].index}.`,
    sorted[0].error && `Darker is further off. The relative error is at most ${brief(sorted[0].error)}, in ${sorted[0].index}, `
      + `and ${brief(sorted[cells.length >> 1].error)} in the median cell.`,
    grid.is_sample && "This tensor is large, so only a sample was read, with its worst element. Grey cells were not read.",
  ].filter(Boolean).join(" ");
  const middle = (edge, at) => (edge[at] + edge[at + 1]) / 2;
  const axis = (number, size) => ({
    title: { text: `axis ${number}` }, visible: number !== null, showgrid: false, zeroline: false, tickformat: ",d",
    dtick: 2 ** Math.max(Math.ceil(Math.log2(size / 8)), 0),
  });
  const ticks = [low, (low + high) / 2, high];
  return plot("map", [
    {
      type: "heatmap", x, y, z, hovertext, zmin: low, zmax: high, hoverongaps: false,
      colorscale: [[0, "#f3f8fd"], [0.4, "#f7c566"], [0.75, "#d9542b"], [1, "#7f1414"]],
      colorbar: { thickness: 12, outlinewidth: 0, ypad: 0, tickvals: ticks, ticktext: ticks.map((tick) => String(brief(10 ** tick, 2))) },
    },
    {
      mode: "markers", x: broken.map((cell) => middle(x, cell.x)), y: broken.map((cell) => middle(y, cell.y)), hoverinfo: "skip",
      marker: { symbol: "x", size: broken.length > 32 ? 6 : 11, color: colour("ink") }, cliponaxis: false,
    },
  ], {
    height: grid.row_axis === null ? 130 : 300, showlegend: false, plot_bgcolor: "#c4c9d0",
    margin: { l: 60, r: 76, t: 10, b: 42, autoexpand: false },
    xaxis: { ...axis(grid.column_axis, grid.width), range: [x[0], x.at(-1)] },
    yaxis: { ...axis(grid.row_axis, grid.height), range: [y.at(-1), y[0]] },
  });
}

function drawMap() {
  const [faults, axes] = ["fault", "axes"].map((id) => document.getElementById(id));
  const grids = [...new Set(data.maps.position)].map((position) => records(data.maps).filter((grid) => grid.position === position));
  faults.append(...grids.map(([grid]) => new Option(`fault ${grid.position}: ${grid.name} [${grid.shape.join(", ")}]`)));
  axes.onchange = () => drawGrid(grids[faults.selectedIndex][axes.selectedIndex]);
  faults.onchange = () => {
    axes.replaceChildren(...grids[faults.selectedIndex].map((grid) => new Option(`axes ${grid.row_axis} and ${grid.column_axis}`)));
    axes.hidden = axes.length < 2;
    return axes.onchange();
  };
  return faults.onchange();
}

const charts = Object.entries({ map: drawMap, order: drawOrder, heat: drawHeat, tokens: drawTokens, trend: drawTrend });
Promise.all(charts.map(([id, draw]) => document.getElementById(id) && draw())).then(() => {
  document.body.dataset.drawn = "true";
});
