
"use strict";

const NO_FLOATS = "no floats";
const CROWD = 12;
const PLUMBING = new Set(["_Arg", "_Retval", "NoOp", "Const", "VarHandleOp", "ReadVariableOp"]);
const GRADIENT = /(^|\/)(gradient_tape|gradients(_\d+)?)\//;
// The page opens on the innermost scope with this share of the forward matrix ops.
const MOST = 0.8;

const newScope = (label, parent) => ({ label, parent, scopes: new Map(), items: [], ops: [] });

/** The plan's ops, linked to their inputs and readers, and the tree of name scopes that holds them. */
function buildScopes(plan) {
  const root = newScope(plan.graph, null);
  const key = (op, name) => JSON.stringify([op.function, name]);
  const named = new Map();

  const ops = plan.decisions.map((decision, order) => {
    const op = { ...decision, order, type: decision.dtype || NO_FLOATS, readers: [] };
    op.text = [op.function, op.name, op.op, op.reason, op.detail].join("\n").toLowerCase();
    const path = op.name.split("/");
    op.label = path.pop();
    if (op.function) path.unshift(`${op.function}()`);
    op.parent = root;
    for (const label of path) {
      if (!op.parent.scopes.has(label)) {
        const scope = newScope(label, op.parent);
        op.parent.scopes.set(label, scope);
        op.parent.items.push(scope);
      }
      op.parent = op.parent.scopes.get(label);
    }
    op.parent.items.push(op);
    for (let scope = op.parent; scope; scope = scope.parent) scope.ops.push(op);
    // A function is listed once for each way it is called, so a name means its latest bearer.
    op.sources = op.inputs.map((name) => named.get(key(op, name)));
    named.set(key(op, op.name), op);
    return op;
  });

  for (const op of ops) {
    const sources = op.sources.map((source, index) => source || named.get(key(op, op.inputs[index])));
    op.sources = [...new Set(sources.filter(Boolean))];
    for (const source of op.sources) source.readers.push(op);
    op.isConstant = op.op === "Const" || (op.sources.length > 0 && op.sources.every((source) => source.isConstant));
  }
  tidy(root);
  return { ops, root };
}

/** Shows a scope of one op as that op. Folds what would bury the scopes: plumbing, and crowds of one op type. */
function tidy(scope) {
  scope.scopes.forEach(tidy);
  scope.items = scope.items.map((item) => {
    if (item.ops?.length !== 1) return item;
    return Object.assign(item.ops[0], { parent: scope, label: `${item.label}/${item.ops[0].label}` });
  });
  if (!scope.items.some((item) => item.ops)) return;
  // An op between two layers keeps its place. In a fold, it would tie all the layers together.
  const inside = new Set(scope.ops.filter((op) => !op.isConstant && !PLUMBING.has(op.op)));
  const isBetween = (op) => [op.sources, op.readers].every((ops) => ops.some((other) => inside.has(other)));
  const kindOf = (item) => (PLUMBING.has(item.op) ? "plumbing" : item.ops || isBetween(item) ? "" : item.op);
  scope.items = groupBy(scope.items, kindOf).flatMap(([op, group]) => {
    if (!op || (op !== "plumbing" && group.length <= CROWD)) return group;
    const ordered = group.sort((a, b) => a.order - b.order);
    const fold = Object.assign(newScope(`(${op} ops)`, scope), { items: ordered, ops: ordered, isPlumbing: op === "plumbing" });
    for (const each of group) each.parent = fold;
    return [fold];
  });
}

function homeOfLayers(scope) {
  const size = (item) => opsOf(item).filter((op) => op.flops !== null && !GRADIENT.test(op.name)).length;
  const enough = Math.max(MOST * size(scope), 1);
  const inner = scope.items.find((item) => item.ops && item.items.some((each) => each.ops) && size(item) >= enough);
  return inner ? homeOfLayers(inner) : scope;
}

function opsOf(item) {
  return item.ops || [item];
}

/** Pairs of a key and the values that have it, the largest group first. */
function groupBy(values, keyOf) {
  const groups = new Map();
  for (const value of values) {
    const key = keyOf(value);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(value);
  }
  return [...groups].sort((a, b) => b[1].length - a[1].length);
}
