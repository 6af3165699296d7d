// From spans to pixels. Each column of a track is filled by the shares of its time that the phases take.
// So a span that is wide shows as a bar, and a thousand that share a pixel show as their mix.

const STRIPE = 6; // pixels, after which a pattern repeats

// Phases differ by pattern as well as by colour. Each tells whether a pixel is marked.
const PATTERNS = {
  plain: () => false,
  rising: (x, y) => (x + y) % STRIPE === 0,
  falling: (x, y) => (x + STRIPE - y) % STRIPE === 0,
  crossed: (x, y) => PATTERNS.rising(x, y) || PATTERNS.falling(x, y),
  upright: (x) => x % 3 === 0,
  level: (x, y) => y % 3 === 0,
  dotted: (x, y) => x % 3 === 0 && y % 3 === 0,
  checked: (x, y) => x < 3 === y < 3,
};
const PATTERN_OF = {
  forward: "plain",
  backward: "falling",
  weights: "crossed",
  data: "checked",
  copy: "upright",
  wait: "dotted",
  bubble: "level",
  idle: "level",
  push: "rising",
  send: "rising",
  pull: "level",
  allreduce: "crossed",
  reduce_scatter: "rising",
  allgather: "level",
  reduce: "falling",
  broadcast: "plain",
  validate: "plain",
  update: "upright",
};
const FAINT = new Set(["wait", "bubble", "idle", "barrier"]); // the page shows through them

function lightness([red, green, blue]) {
  return (0.3 * red + 0.59 * green + 0.11 * blue) / 255;
}

function mixed(colour, other, share) {
  return colour.map((part) => Math.round(part + (other - part) * share));
}

class Brush {
  constructor(phase, hex, isDark) {
    let colour = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
    if (isDark && lightness(colour) < 0.3) colour = mixed(colour, 255, 0.3);
    const isFaint = FAINT.has(phase);
    const isLight = isFaint ? !isDark : lightness(colour) > 0.55;
    const mark = mixed(colour, lightness(colour) > 0.55 ? 0 : 255, 0.35);
    const opacity = isFaint && isDark ? 60 : 255;
    const names = Object.keys(PATTERNS);
    const sumOfLetters = [...phase].reduce((sum, letter) => sum + letter.codePointAt(0), 0);
    const isMarked = PATTERNS[PATTERN_OF[phase] ?? names[1 + (sumOfLetters % (names.length - 1))]];

    this.css = `rgb(${colour})`;
    this.ink = isLight ? "#000" : "#fff"; // for text on it
    this.plain = pixel(colour, opacity);
    this.tile = Uint32Array.from({ length: STRIPE * STRIPE }, (_, at) =>
      isMarked(at % STRIPE, Math.floor(at / STRIPE)) ? pixel(mark, 255) : this.plain,
    );
  }

  swatch() {
    const canvas = Object.assign(document.createElement("canvas"), { width: 18, height: 12 });
    const image = new ImageData(canvas.width, canvas.height);
    const pixels = new Uint32Array(image.data.buffer);
    pixels.forEach((_, at) => {
      pixels[at] = this.tile[(Math.floor(at / canvas.width) % STRIPE) * STRIPE + (at % STRIPE)];
    });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }
}

function pixel(colour, opacity) {
  return new Uint32Array(Uint8Array.of(...colour, opacity).buffer)[0];
}

// Note in a `line` of changes that one more span covers the columns from `left` to `right`.
function cover(line, left, right) {
  const first = Math.floor(left);
  const last = Math.floor(right);
  line[first] += 1 - (left - first);
  line[first + 1] += left - first;
  line[last] -= 1 - (right - last);
  line[last + 1] -= right - last;
}

class Painter {
  constructor(spans, rows, isDark) {
    this.spans = spans;
    this.rows = rows;
    this.isDark = isDark;
    this.brushes = spans.phases.map((phase, number) => new Brush(phase, spans.colours[number], isDark));
    this.tracks = rows.tracksOf(spans);
    this.serverTracks = rows.serverTracksOf(spans);
    this.numberOfWord = Int32Array.from(spans.words, (word) => spans.phases.indexOf(word));
  }

  brushOf(index) {
    return this.brushes[this.numberOfWord[this.spans.phase[index]]];
  }

  // A canvas with all spans between these times, or `only` those of some indices.
  picture(start, end, width, only = null) {
    const changes = this.changesOfCover(start, end, width, only);
    const image = new ImageData(width, this.rows.total);
    const pixels = new Uint32Array(image.data.buffer);
    changes.forEach((ofTrack, track) => this.fillTrack(pixels, width, track, ofTrack));
    const canvas = Object.assign(document.createElement("canvas"), { width, height: image.height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  // By track and phase: how much more of each column is covered than of the one before.
  changesOfCover(start, end, width, only) {
    const { spans, tracks, serverTracks, numberOfWord } = this;
    const scale = width / (end - start);
    const changes = Array.from({ length: 2 * this.rows.all.length }, () => this.brushes.map(() => null));
    const count = only ? only.length : spans.count;
    for (let next = 0; next < count; next++) {
      const index = only ? only[next] : next;
      if (spans.end[index] <= start || spans.start[index] >= end || tracks[index] < 0) continue;
      const left = Math.max((spans.start[index] - start) * scale, 0);
      const right = Math.min((spans.end[index] - start) * scale, width);
      const phase = numberOfWord[spans.phase[index]];
      cover((changes[tracks[index]][phase] ??= new Float32Array(width + 2)), left, right);
      if (serverTracks[index] >= 0) {
        cover((changes[serverTracks[index]][phase] ??= new Float32Array(width + 2)), left, right);
      }
    }
    return changes;
  }

  fillTrack(pixels, width, track, changes) {
    const [top, height] = this.rows.band(track);
    const ranks = this.rows.all[track >> 1].ranks.length;
    const lines = changes.filter((line) => line);
    const brushes = this.brushes.filter((_, phase) => changes[phase]);
    const covers = new Float64Array(lines.length);
    for (let x = 0; lines.length && x < width; x++) {
      let total = 0;
      for (let each = 0; each < lines.length; each++) total += covers[each] += lines[each][x];
      const pixelsEach = height / Math.max(total, ranks); // transfers that overlap share the track
      // The rounding differs from column to column, so that a share of less than a pixel shows in some.
      let filled = 0.05 + 0.9 * ((x * 0.618) % 1);
      let y = top;
      for (let each = 0; each < lines.length; each++) {
        filled += covers[each] * pixelsEach;
        const { tile, plain } = brushes[each];
        for (const stop = top + Math.min(Math.floor(filled), height); y < stop; y++) {
          pixels[y * width + x] = height < 5 ? plain : tile[(y % STRIPE) * STRIPE + (x % STRIPE)];
        }
      }
    }
  }
}
