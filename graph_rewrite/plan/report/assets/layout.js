
const BOX = { width: 168, height: 50, across: 184, down: 74 };

/** One box for each op and inner scope of `scope`, with its edges, in the order of its rows. */
function rankedBoxes(scope) {
  // The plan lists producers first, so an item's last op says where it belongs.
  const boxes = scope.items
    .map((item) => ({ item, order: opsOf(item).at(-1).order, sources: new Set(), readers: [], rank: 0 }))
    .sort((a, b) => a.order - b.order);
  const boxOf = new Map(boxes.flatMap((box) => opsOf(box.item).map((op) => [op, box])));
  for (const box of boxes) {
    for (const op of opsOf(box.item)) {
      for (const source of op.sources.map((each) => boxOf.get(each))) {
        if (!source || source === box) continue;
        box.sources.add(source);
        if (source.order > box.order) continue;
        source.readers.push(box);
        box.rank = Math.max(box.rank, source.rank + 1);
      }
    }
  }
  // Weights and constants move down to their first reader, or they would all crowd the top row.
  for (const box of [...boxes].reverse()) {
    if (box.readers.length) box.rank = box.readers.reduce((top, r) => Math.min(top, r.rank), Infinity) - 1;
  }
  return boxes.sort((a, b) => a.rank - b.rank || a.order - b.order);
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
