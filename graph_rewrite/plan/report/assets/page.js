
// However large the graph, the page holds only this many boxes, and lists grow by this many rows.
const BOXES_PER_PAGE = 300;
const ROWS_PER_STEP = 100;
const HINTS_SHOWN = 5;

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const { ops, root } = buildScopes(plan);
const hints = JSON.parse(byId("hints").textContent).map(([order, share, policy]) =>
  Object.assign(ops[order], { share: `${(100 * share).toFixed(1)}% of matrix FLOPs`, policy }),
);
const state = { scope: root, boxes: [], page: 0, selected: null, type: null, reason: null, matches: null };

/** Strings among `children` become text nodes: nothing from the plan is ever parsed as markup. */
function element(tag, { type, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  if (type) made.dataset.type = type;
  made.append(...children);
  return made;
}

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const link = (text, onclick, disabled = false) => element("button", { className: "link", onclick, disabled }, text);
const row = (type, onclick, text, note) =>
  element("button", { className: "row", type, onclick }, text, element("small", {}, note));
const opRow = (op) => row(op.type, () => select(op), op.name, `${op.op}, ${op.type}: ${op.reason}`);

const hintRow = (op) => row(op.type, () => select(op), op.name, `${op.share}: ${op.reason}`);

function list(values, rowOf, start = 0, end = start + ROWS_PER_STEP) {
  const rows = values.slice(start, end).map(rowOf);
  if (end >= values.length) return rows;
  const more = link(`Show more (${values.length - end} left)`, () => more.replaceWith(...list(values, rowOf, end)));
  return [...rows, more];
}

function drawTypes() {
  const chips = groupBy(ops, (op) => op.type).map(([type, group]) => {
    const onclick = () => filter(state.type === type ? null : type, null);
    const ariaPressed = String(state.type === type);
    return element("button", { className: "chip", type, onclick, ariaPressed }, `${type}: ${count(group.length, "op")}`);
  });
  byId("types").replaceChildren(...chips);
}

function drawFinder() {
  if (state.matches) {
    const clear = link("Clear", () => {
      byId("search").value = "";
      filter(null, null);
    });
    byId("found").replaceChildren(`${count(state.matches.size, "op")} found`, clear);
    byId("results").replaceChildren(...list([...state.matches], opRow));
    return;
  }
  const reasons = groupBy(ops.filter((op) => op.dtype), (op) => `${op.type} ${op.reason}`).map(([, group]) => {
    const { type, reason } = group[0];
    return row(type, () => filter(type, reason), reason, `${count(group.length, "op")} in ${type}`);
  });
  const edits = groupBy(plan.edits, (edit) => edit.reason).map(([reason, group]) =>
    row(NO_FLOATS, () => drawEdits(reason, group), reason, count(group.length, "change")),
  );
  const largest = hints.length ? [...list(hints, hintRow, 0, HINTS_SHOWN), element("h2", {}, "Reasons")] : [];
  const changes = edits.length ? [element("h2", {}, "Other changes"), ...edits] : [];
  byId("found").replaceChildren(hints.length ? "Largest matrix ops in float32" : "Reasons");
  byId("results").replaceChildren(...largest, ...reasons, ...changes);
}

function filter(type, reason) {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (op) =>
    (!type || op.type === type) && (!reason || op.reason === reason) && words.every((word) => op.text.includes(word));
  Object.assign(state, { type, reason, matches: type || words.length ? new Set(ops.filter(matches)) : null });
  drawTypes();
  drawFinder();
  drawGraph();
}

function openScope(scope) {
  Object.assign(state, { scope, boxes: rankedBoxes(scope) });
  turnTo(0);
}

/** A scope that holds nothing but one other scope is not worth a click. */
function enter(scope) {
  while (scope.items.length === 1 && scope.items[0].ops) scope = scope.items[0];
  openScope(scope);
}

function turnTo(page) {
  state.page = page;
  drawTrail();
  drawGraph();
  byId("viewport").scrollTop = 0;
}

function drawTrail() {
  const trail = [];
  for (let scope = state.scope; scope; scope = scope.parent) {
    trail.unshift(link(scope.label, openScope.bind(null, scope)), "/");
  }
  const { page, boxes } = state;
  const pages = Math.ceil(boxes.length / BOXES_PER_PAGE);
  const previous = link("Previous", () => turnTo(page - 1), page === 0);
  const next = link("Next", () => turnTo(page + 1), page + 1 === pages);
  if (pages > 1) trail.push(element("span", { id: "pager" }, previous, ` part ${page + 1} of ${pages} `, next));
  byId("trail").replaceChildren(...trail);
}

function boxElement({ item, x, y }) {
  let made;
  if (item.ops) {
    const shares = groupBy(item.ops, (op) => op.type).sort((a, b) => a[0].localeCompare(b[0]));
    const bar = shares.map(([type, group]) => element("span", { type, style: `flex: ${group.length}` }));
    const note = `${count(item.ops.length, "op")}, ${item.ops.filter((op) => op.lowered).length} lowered`;
    const content = [element("b", {}, `${item.label}/`), element("small", {}, note), element("span", { className: "bar" }, ...bar)];
    made = element("button", { className: "box scope", title: item.label, onclick: () => enter(item) }, ...content);
  } else {
    const content = [element("span", {}, item.label), element("small", {}, `${item.type} ${item.op}`)];
    const title = `${item.name}\n${item.reason}`;
    made = element("button", { className: "box op", type: item.type, title, onclick: () => select(item) }, ...content);
  }
  made.classList.toggle("selected", item === state.selected);
  made.classList.toggle("unmatched", Boolean(state.matches) && !opsOf(item).some((op) => state.matches.has(op)));
  made.style = `left: ${x}px; top: ${y}px; width: ${BOX.width}px; height: ${BOX.height}px`;
  return made;
}

function drawGraph() {
  const boxes = state.boxes.slice(state.page * BOXES_PER_PAGE, (state.page + 1) * BOXES_PER_PAGE);
  const size = place(boxes, byId("viewport").clientWidth - 32);
  const shown = new Set(boxes);
  const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const edges = svgElement("svg");
  for (const box of boxes) {
    for (const source of [...box.sources].filter((each) => shown.has(each))) {
      const path = edges.appendChild(svgElement("path"));
      path.setAttribute("d", edgePath(source, box));
      path.classList.toggle("near", [source.item, box.item].includes(state.selected));
    }
  }
  byId("graph").style = `width: ${size.width}px; height: ${size.height}px`;
  byId("graph").replaceChildren(edges, ...boxes.map(boxElement));
}

function select(op) {
  const scrolled = byId("viewport").scrollTop;
  state.selected = op;
  if (state.scope !== op.parent) Object.assign(state, { scope: op.parent, boxes: rankedBoxes(op.parent) });
  turnTo(Math.floor(state.boxes.findIndex((box) => box.item === op) / BOXES_PER_PAGE));
  byId("viewport").scrollTop = scrolled;
  byId("graph").querySelector(".selected").focus();
  drawDetails(op);
}

function drawDetails(op) {
  const edits = plan.edits.filter((edit) => edit.function === op.function && edit.name.replace(/:\d+$/, "") === op.name);
  const facts = [
    op.detail,
    op.emulated && `Emulated: it runs the float32 kernel between roundings to ${op.dtype}.`,
    op.flops && `${op.flops.toLocaleString("en")} FLOPs`,
    op.share,
    op.policy && element("span", {}, "To lower it: ", element("code", { id: "policy" }, `policy=${op.policy}`)),
    op.function && `In the function ${op.function}`,
    ...edits.map((edit) => `Also changed: ${edit.reason}`),
  ];
  const section = (title, others) => (others.length ? [element("h2", {}, title), ...list(others, opRow)] : []);
  byId("details").replaceChildren(
    element("h2", { id: "name" }, op.name),
    element("p", { className: "chip", type: op.type }, `${op.op}, ${op.lowered ? "lowered to " : ""}${op.type}`),
    element("p", { id: "reason" }, element("b", {}, "Why: "), op.reason),
    ...facts.filter(Boolean).map((fact) => element("p", {}, fact)),
    ...section("Inputs", op.sources),
    ...section("Read by", op.readers),
  );
}

function drawEdits(reason, edits) {
  const names = list(edits, (edit) => element("p", {}, edit.name));
  byId("details").replaceChildren(element("h2", { id: "name" }, reason), ...names);
}

byId("setting").append(`precision_mode ${plan.precision_mode || "not set"}, on ${plan.device}`);
if (plan.assumed_shapes.length) {
  const shapes = plan.assumed_shapes.slice(0, 6).map(([name, shape]) => `${name} [${shape.join(", ")}]`);
  byId("setting").append(`. Sizes assumed: ${shapes.join(", ")}${plan.assumed_shapes.length > 6 ? ", ..." : ""}`);
}
byId("details").append(element("p", {}, "Click a scope to open it, and an op to see why it has its type."));
byId("search").oninput = () => filter(state.type, state.reason);
window.onresize = drawGraph;
drawTypes();
drawFinder();
enter(homeOfLayers(root));
