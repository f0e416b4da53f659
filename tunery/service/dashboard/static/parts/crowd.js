// Chart.js keeps an object for each point, which is slow for tens of thousands. So a crowd is
// painted directly, and only one point in each cell of a grid is there to be hovered and clicked.
const COLUMNS = 100;
const ROWS = 25;
const SIDE = 2.5;

/** A cell's number for a value of `key`. */
function cells(points, key, count) {
  let [least, most] = [Infinity, -Infinity];
  for (const point of points) {
    least = Math.min(least, point[key]);
    most = Math.max(most, point[key]);
  }
  return (point) => Math.round(((point[key] - least) / (most - least || 1)) * count);
}

export function asCrowd(dataset) {
  const crowd = dataset.data;
  const [column, row] = [cells(crowd, "x", COLUMNS), cells(crowd, "y", ROWS)];
  const chosen = new Map();
  for (const point of crowd) {
    const cell = row(point) * (COLUMNS + 1) + column(point);
    if (!(chosen.get(cell)?.y >= point.y)) chosen.set(cell, point);
  }
  return { ...dataset, crowd, data: [...chosen.values()], pointRadius: 0, pointHitRadius: 8 };
}

export const crowdPainter = {
  id: "crowd",
  beforeDatasetDraw({ ctx, scales: { x, y }, data }, { index }) {
    const { crowd = [], borderColor } = data.datasets[index];
    ctx.save();
    Object.assign(ctx, { fillStyle: borderColor, globalAlpha: 0.5 });
    for (const point of crowd) {
      ctx.fillRect(
        x.getPixelForValue(point.x) - SIDE / 2,
        y.getPixelForValue(point.y) - SIDE / 2,
        SIDE,
        SIDE,
      );
    }
    ctx.restore();
  },
};
