// The tree of modules. A node's children become elements only when it is opened.
"use strict";

(() => {
  const MOST_CHILDREN = 100;
  const MODULE = /^(?:Module|Cell)\.(?:(.*)\.)?([^.]+\.(?:forward|backward|update|parameters_grad|reduced_grad)(?:\.\d+)?)$/;
  const FUNCTION = /\.\d+\.(forward|backward)$/;
  const MARKS = { fault: "✕", shape_mismatch: "✕", unreadable: "?", only_target: "?", only_golden: "?", inherited: "↓", skipped: "–" };
  const WORDS = { ok: "within tolerance", inherited: "affected by an earlier error" };
  const create = (tag, className, textContent = "") => Object.assign(document.createElement(tag), { className, textContent });
  const newNode = (name) => ({ name, children: new Map(), gravity: -1, error: null, faults: 0 });

  /** Return the modules around an op, and then its own name. */
  function pathOf(op, parent) {
    const module = MODULE.exec(op);
    if (module) return [...(module[1]?.split(".") ?? []), module[2]];
    if (FUNCTION.test(op)) return [...(parent ? pathOf(parent).slice(0, -1) : []), op];
    return op.split(op.includes("/") ? "/" : ".").filter(Boolean);
  }

  /** Count an op, or another node, as part of a node. */
  function absorb(node, part) {
    if (part.gravity > node.gravity) Object.assign(node, { gravity: part.gravity, status: part.status });
    if (part.error !== null) node.error = Math.max(node.error, part.error === "NaN" ? Infinity : part.error);
    node.faults += part.faults;
    node.has_first ||= part.has_first;
    return node;
  }

  /** Return a node's children. Where there are many, neighbours are grouped. */
  function childrenOf(node) {
    const children = [...node.children.values()];
    let size = 1;
    while (children.length > size * MOST_CHILDREN) size *= MOST_CHILDREN;
    if (size === 1) return children;
    return Array.from({ length: Math.ceil(children.length / size) }, (_, at) => {
      const group = children.slice(at * size, (at + 1) * size);
      return { ...group.reduce(absorb, newNode(`${group[0].name} … ${group.at(-1).name}`)), children: new Map(group.entries()) };
    });
  }

  function draw(node) {
    let name = node.name;
    while (node.children.size === 1) {
      [node] = node.children.values();
      name += ` › ${node.name}`;
    }
    const isLeaf = !node.children.size;
    const line = create(isLeaf ? "button" : "summary", `node ${node.status}${isLeaf && node.has_first ? " culprit" : ""}`);
    const words = isLeaf || !node.faults ? (WORDS[node.status] ?? node.status.replace("_", " ")) : `${node.faults} faulty`;
    line.append(create("span", "sign", MARKS[node.status] ?? "✓"), create("span", "label", name), create("span", "status", words));
    line.append(create("span", "number", brief(node.error)));
    if (isLeaf) return Object.assign(line, { title: node.op, onclick: () => searchTable(node.op) });
    const branch = create("details", "");
    const fill = () => branch.children.length > 1 || branch.append(...childrenOf(node).map(draw));
    branch.append(line);
    if (node.has_first) fill();
    return Object.assign(branch, { open: Boolean(node.has_first), ontoggle: fill });
  }

  const root = newNode("");
  for (const op of records(data.tree)) {
    const path = pathOf(op.op, op.parent);
    // The op's full name is the leaf's key, so that it stays apart from a module of the same name.
    const keys = [...path.slice(0, -1), `\n${op.op}`];
    let node = root;
    keys.forEach((key, depth) => {
      if (!node.children.has(key)) node.children.set(key, newNode(path[depth] ?? op.op));
      node = absorb(node.children.get(key), op);
    });
    node.op = op.op;
  }
  const tree = document.getElementById("tree");
  tree.append(...childrenOf(root).map(draw));
  tree.querySelector("details:only-child")?.setAttribute("open", "");
  tree.scrollTop = (tree.querySelector(".culprit")?.offsetTop ?? 0) - tree.clientHeight * 0.6;
})();
