
const BOX = { width: 168, height: 50, across: 184, down: 74 };

/** One box for each op and inner scope of `scope`, with its edges, in the order of its rows. */
function rankedBoxes(scope) {
  const unsorted = scope.items.map((item) => ({ item, sources: new Set(), readers: [], rank: 0 }));
  const boxOf = new Map(unsorted.flatMap((box) => opsOf(box.item).map((op) => [op, box])));
  for (const box of unsorted.filter((box) => !box.item.isPlumbing)) {
    for (const op of opsOf(box.item).flatMap((op) => op.sources)) {
      const source = boxOf.get(op);
      // Grappler keeps one of many equal constants, in any layer's scope. That is no flow between the layers.
      const isFlow = source && !source.item.isPlumbing && !(op.isConstant && source.item.ops);
      if (isFlow && source !== box) box.sources.add(source);
    }
  }
  const boxes = sourcesFirst(unsorted);
  for (const box of boxes) {
    for (const source of [...box.sources].filter((source) => source.order < box.order)) {
      source.readers.push(box);
      box.rank = Math.max(box.rank, source.rank + 1);
    }
  }
  // Weights and constants move down to their first reader, or they would all crowd the top row.
  for (const box of [...boxes].reverse()) {
    if (box.readers.length) box.rank = box.readers.reduce((top, r) => Math.min(top, r.rank), Infinity) - 1;
  }
  return boxes.sort((a, b) => a.rank - b.rank || a.order - b.order);
}

/** Numbers the boxes in a topological order. Where they form a cycle, the one that ends last comes first. */
function sourcesFirst(boxes) {
  const end = (box) => opsOf(box.item).at(-1).order;
  const sorted = [];
  const seen = new Set();
  const stack = [{ sources: boxes.sort((a, b) => end(a) - end(b)).values() }];
  while (stack.length) {
    const { value: next } = stack.at(-1).sources.next();
    if (!next) {
      const { box } = stack.pop();
      if (box) box.order = sorted.push(box);
    } else if (!seen.has(next)) {
      seen.add(next);
      stack.push({ box: next, sources: next.sources.values() });
    }
  }
  return sorted;
}

/** Gives each box its `x` and `y`, wrapping a rank that is wider than `width`. Returns the size used. */
function place(boxes, width) {
  const columns = Math.max(1, Math.floor(width / BOX.across));
  const placed = new Set();
  const pull = (box) => {
    const above = [...box.sources].filter((source) => placed.has(source));
    return above.length ? above.reduce((sum, source) => sum + source.x, 0) / above.length : width;
  };
  let y = 0;
  for (const [, rank] of groupBy(boxes, (box) => box.rank).sort((a, b) => a[0] - b[0])) {
    rank.sort((a, b) => pull(a) - pull(b));
    for (let start = 0; start < rank.length; start += columns, y += BOX.down) {
      const row = rank.slice(start, start + columns);
      row.forEach((box, index) => {
        Object.assign(box, { x: ((columns - row.length) / 2 + index) * BOX.across, y });
        placed.add(box);
      });
    }
  }
  return { width: columns * BOX.across, height: y };
}

function edgePath(source, reader) {
  const [x0, y0] = [source.x + BOX.width / 2, source.y + BOX.height];
  const [x1, y1] = [reader.x + BOX.width / 2, reader.y];
  // An edge that passes other rows swings out, so that their boxes do not hide it.
  const adjacent = reader.y - source.y === BOX.down;
  const [swing, reach] = adjacent ? [0, 12] : [BOX.across * (x0 > x1 ? 1 : -1), 30];
  return `M${x0},${y0} C${x0 + swing},${y0 + reach} ${x1 + swing},${y1 - reach} ${x1},${y1}`;
}
