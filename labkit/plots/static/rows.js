// The rows of a timeline. A row is one rank, or several that are folded together.
// It has two tracks: what its ranks compute, and under that, what travels meanwhile.

const MOST_ROWS = 80;
const TALLEST_ROW = 26; // pixels, as is the next
const ALL_ROWS = 160;

// The ways in which these ranks can be folded.
function foldings(ranks) {
  const workers = ranks.filter((each) => each.role === "worker");
  return ["host", "stage", "replica"].filter((name) => {
    const groups = new Set(workers.map((each) => each[name])).size;
    return groups > 1 && groups < workers.length;
  });
}

// Many ranks are folded, as rows of a pixel or two are hard to read.
function usualFolding(ranks, ways) {
  if (ranks.length <= MOST_ROWS / 2) return "rank";
  return ways.includes("stage") ? "stage" : (ways[1] ?? "rank");
}

class Rows {
  constructor(ranks, folding) {
    const [workers, servers] = ["worker", "server"].map((role) => ranks.filter((each) => each.role === role));
    const serverRows = mergedTo(MOST_ROWS / 5, folded(servers, "rank"));
    this.all = [...mergedTo(MOST_ROWS - serverRows.length, folded(workers, folding)), ...serverRows];
    this.height = Math.max(Math.min(Math.floor(ALL_ROWS / this.all.length), TALLEST_ROW), 2);
    this.total = Math.max(this.height * this.all.length, TALLEST_ROW);
    this.numbers = { worker: [], server: [] }; // by role and rank, the number of its row
    this.all.forEach((row, number) => {
      for (const each of row.ranks) this.numbers[each.role][each.rank] = number;
    });
  }

  // Row r has the tracks 2r and 2r + 1. A span whose rank has no row gets -1.
  tracksOf(spans) {
    const numbers = spans.words.map((word) => this.numbers[word]);
    const isBeside = spans.words.map((word) => word !== "main" && word !== "lost");
    const isWorker = spans.words.map((word) => word === "worker");
    const tracks = new Int32Array(spans.count);
    for (let index = 0; index < spans.count; index++) {
      const row = numbers[spans.role[index]][spans.rank[index]];
      const isLower = isWorker[spans.role[index]] && isBeside[spans.lane[index]];
      tracks[index] = row === undefined ? -1 : 2 * row + isLower;
    }
    return tracks;
  }

  // A push or a pull crosses its server's link too, so it also shows on that row's lower track. Others get -1.
  serverTracksOf(spans) {
    const isTransfer = spans.words.map((word) => word === "push" || word === "pull");
    const tracks = new Int32Array(spans.count).fill(-1);
    for (let index = 0; index < spans.count; index++) {
      const row = isTransfer[spans.phase[index]] ? this.numbers.server[spans.peer[index]] : undefined;
      if (row !== undefined) tracks[index] = 2 * row + 1;
    }
    return tracks;
  }

  // The top and the height of a track, in pixels.
  band(track) {
    const top = (track >> 1) * this.height;
    const used = this.height - (this.height >= 10 ? 3 : this.height >= 4 ? 1 : 0);
    const upper = Math.round(used * 0.56);
    return track % 2 ? [top + upper, used - upper] : [top, upper];
  }

  trackAt(y) {
    const row = Math.floor(y / this.height);
    if (row < 0 || row >= this.all.length) return -1;
    const [lowerTop, lowerHeight] = this.band(2 * row + 1);
    return 2 * row + (lowerHeight > 0 && y >= lowerTop);
  }
}

function folded(ranks, folding) {
  if (folding === "rank") return ranks.map((each) => ({ label: each.label, ranks: [each] }));
  const groups = new Map();
  for (const each of ranks) {
    const label = folding === "host" ? each.host : `${folding} ${each[folding]}`;
    if (!groups.has(label)) groups.set(label, { label, ranks: [] });
    groups.get(label).ranks.push(each);
  }
  return [...groups.values()];
}

// If there are more than `most` rows, neighbours share one.
function mergedTo(most, rows) {
  const together = Math.ceil(rows.length / most);
  if (together <= 1) return rows;
  const merged = [];
  for (let first = 0; first < rows.length; first += together) {
    const some = rows.slice(first, first + together);
    const last = some.at(-1).label.match(/\d+(?!.*\d)/)?.[0] ?? "…";
    merged.push({ label: `${some[0].label}–${last}`, ranks: some.flatMap((row) => row.ranks) });
  }
  return merged;
}
