// A timeline that one can explore. Its `source` is a kernel or a report, and has two methods:
// `ask(request)` for other spans, and `follow(isOn)` for the latest. Both answer by calling `setFrame`.

const SETTLING = 120; // milliseconds without a gesture, after which the view counts as still
const MOST_TO_EXPLAIN = 200000; // spans
const SHORTEST_VIEW = 1e-7; // seconds
const HELP = "Scroll to zoom, drag to pan, and click a wait to see whom it was for.";
const ALIKE = "Workers that do the same share a row. ";
const KEYS =
  "Timeline. Plus and minus zoom, left and right pan. Up, down, N and P choose a span, and Enter explains it.";

function element(tag, className, properties = {}) {
  return Object.assign(document.createElement(tag), { className }, properties);
}

class Timeline {
  constructor(parent, source) {
    this.source = source;
    this.isFollowing = true;
    this.view = { start: 0, end: 1 };
    this.build(parent);
    this.chart = new Chart(this.canvas);
    listenToPointer(this, this.canvas);
    listenToKeys(this, this.canvas);

    this.resizing = new ResizeObserver(() => this.redraw());
    this.resizing.observe(this.root);
    this.theming = new MutationObserver(() => this.arrange());
    this.theming.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    this.onLink = (event) => {
      const page = event.target.closest(".labkit-link")?.closest(".labkit");
      if (page?.contains(this.root)) this.showEvidence();
    };
    document.addEventListener("click", this.onLink);
  }

  close() {
    this.resizing.disconnect();
    this.theming.disconnect();
    document.removeEventListener("click", this.onLink);
    clearInterval(this.playing);
    clearTimeout(this.settling);
  }

  build(parent) {
    const button = (textContent, title, onclick) => element("button", "", { textContent, title, onclick });
    this.followButton = button("Pause", "Hold the timeline still, or go back to its usual view", () =>
      this.follow(!(this.isFollowing && this.frame?.live)),
    );
    this.pathButton = button("Critical path", "The spans in view that set the pace", () =>
      this.marked?.isPath ? this.mark(null) : this.showCriticalPath(),
    );
    this.backButton = button("All ranks", "Leave this group", () => this.focusOn(null));
    this.folds = element("select", "", { ariaLabel: "Rows", onchange: () => this.arrange() });
    this.stepBox = element("input", "", { type: "number", min: 0, placeholder: "step", ariaLabel: "Go to step" });
    this.stepBox.onchange = () => this.goToStep(this.stepBox.valueAsNumber);
    // JupyterLab keeps Enter from ending an input.
    this.stepBox.addEventListener("keydown", (event) => event.key === "Enter" && this.stepBox.onchange());
    this.caption = element("span", "labkit-caption");
    this.bar = element("div", "labkit-bar");
    const wholeButton = button("Whole run", "Zoom all the way out", () => this.showWholeRun());
    this.bar.append(this.followButton, wholeButton, this.pathButton, this.stepBox, this.folds);
    this.bar.append(this.backButton, this.caption);

    this.canvas = element("canvas", "labkit-spans", { tabIndex: 0, role: "application", ariaLabel: KEYS });
    this.tip = element("div", "labkit-tip", { hidden: true });
    this.legend = element("div", "labkit-legend");
    this.readout = element("div", "labkit-readout", { role: "status" });
    this.root = element("div", "labkit-timeline mathjax_ignore");
    this.root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take the keys
    this.root.append(this.bar, this.canvas, this.legend, this.readout, this.tip);
    parent.append(this.root);
  }

  // What comes from the source

  setOutline(outline) {
    const isAnotherRun = !this.outline || outline.id !== this.outline.id;
    const hasSameRanks = !isAnotherRun && outline.ranks?.length === this.outline.ranks?.length;
    this.outline = outline;
    if (hasSameRanks) return;
    if (isAnotherRun) Object.assign(this, { frame: null, spans: null, marked: null, cursor: null, isFollowing: true });
    this.focusOn(null);
  }

  setFrame(frame) {
    if (!frame.id || frame.id !== this.outline?.id) return;
    if (frame.missing) return this.say(frame.missing);
    if (frame.ends && !frame.is_asked_for && !this.isFollowing && this.frame) {
      Object.assign(this.frame, { live: frame.live, length: frame.length }); // the user is looking elsewhere
      return this.redraw();
    }
    this.frame = frame;
    this.spans = new Spans(frame);
    this.memory = frame.memory && { ...frame.memory, ...unpack(frame.memory.columns, frame.bytes) };
    if (frame.ends) this.play(frame.ends, frame.width, frame.seconds);
    this.arrange();
    if (this.painter) this.markAgain();
  }

  // Marks are indices, which are others in each frame.
  markAgain() {
    const { marked, cursor, spans } = this;
    const isCursor = (span) => describe(span) === describe(cursor);
    const same = cursor && spans.between(cursor.start, cursor.end).map((index) => spans.at(index)).find(isCursor);
    this.mark(null);
    if (marked?.isEvidence) this.markEvidence();
    else if (marked?.isPath) this.showCriticalPath();
    else if (same && marked) this.explain(same);
    else if (same) this.say(describe((this.cursor = same)));
  }

  // Ranks report only a few times a second, so a frame brings several views, to be shown one by one.
  play(ends, width, seconds) {
    const coming = [...ends];
    const showNext = () => {
      const end = coming.shift();
      this.view = { start: end - width, end };
      this.redraw();
      if (!coming.length) clearInterval(this.playing);
    };
    clearInterval(this.playing);
    if (ends.length > 1) this.playing = setInterval(showNext, (1000 * seconds) / ends.length);
    showNext();
  }

  // Rows

  focusOn(row) {
    this.focus = row;
    const ranks = this.ranks();
    const old = this.folds.value;
    const ways = ["rank", ...foldings(ranks).filter((name) => name === "stage" || !this.outline.has_stand_ins)];
    this.folds.replaceChildren(...ways.map((name) => new Option(`by ${name}`, name)));
    this.folds.value = !row && old !== "rank" && ways.includes(old) ? old : usualFolding(ranks, ways);
    this.folds.hidden = ways.length < 2;
    this.backButton.hidden = !row;
    this.arrange();
  }

  ranks() {
    return this.focus?.ranks ?? this.outline.ranks ?? [];
  }

  arrange() {
    const hasSpans = Boolean(this.spans && this.ranks().length);
    this.painter = null;
    this.bar.hidden = this.canvas.hidden = this.legend.hidden = !hasSpans;
    if (!hasSpans) return this.say(this.outline?.blank ?? "");
    this.painter = new Painter(this.spans, new Rows(this.ranks(), this.folds.value), this.chart.isDark());
    const entries = this.spans.phases.map((phase, number) => {
      const entry = element("span", "");
      entry.append(this.painter.brushes[number].swatch(), phase);
      return entry;
    });
    this.legend.replaceChildren(...entries);
    this.redraw();
  }

  // The view

  follow(isOn) {
    if (!isOn && !this.isFollowing) return;
    this.isFollowing = isOn;
    clearInterval(this.playing);
    if (isOn) this.mark(null);
    this.source.follow(isOn);
    this.redraw();
  }

  zoom(factor, around = (this.view.start + this.view.end) / 2) {
    const { start, end } = this.view;
    const kept = Math.max(1 / factor, SHORTEST_VIEW / (end - start));
    this.moveTo(around - (around - start) * kept, around + (end - around) * kept);
  }

  pan(share) {
    const by = share * (this.view.end - this.view.start);
    this.moveTo(this.view.start + by, this.view.end + by);
  }

  showWholeRun() {
    this.moveTo(0, this.frame.length);
  }

  goToStep(step) {
    if (Number.isNaN(step)) return;
    this.stepBox.value = "";
    this.follow(false);
    this.source.ask({ step });
  }

  moveTo(start, end) {
    this.follow(false);
    const width = Math.min(end - start, this.frame.length);
    start = Math.max(Math.min(start, this.frame.length - width), 0);
    this.view = { start, end: start + width };
    this.tip.hidden = true;
    clearTimeout(this.settling);
    this.settling = setTimeout(() => this.settle(), SETTLING);
    this.redraw();
  }

  settle() {
    this.settling = null;
    const { start, end } = this.view;
    if (start < this.frame.start || end > this.frame.end) this.source.ask({ start, end });
    else if (this.marked?.isPath) this.showCriticalPath();
    this.redraw();
  }

  redraw() {
    this.drawing ??= requestAnimationFrame(() => {
      this.drawing = null;
      if (this.painter && this.canvas.clientWidth) this.draw();
    });
  }

  draw() {
    if (this.painter.isDark !== this.chart.isDark()) return this.arrange(); // it was not on the page then
    const { painter, frame, memory, view, marked, cursor } = this;
    this.chart.draw({ painter, frame, memory, view, marked, cursor, isMoving: Boolean(this.settling) });
    this.followButton.textContent = !frame.live ? "Reset" : this.isFollowing ? "Pause" : "Follow";
    this.pathButton.ariaPressed = Boolean(marked?.isPath);
    const digits = Math.min(Math.max(Math.ceil(2 - Math.log10(view.end - view.start)), 0), 9);
    const since = `from ${view.start.toFixed(digits)} s`;
    this.caption.textContent = `${duration(view.end - view.start)} of ${this.outline.clock} time, ${since}`;
    // For tests and benchmarks, which cannot read a canvas.
    Object.assign(this.root.dataset, view, { left: this.chart.left, rowHeight: painter.rows.height });
  }

  // Reading spans

  spansAt(x, track) {
    const { spans, tracks, serverTracks } = this.painter;
    const inTrack = (index) => tracks[index] === track || serverTracks[index] === track;
    const under = spans.between(this.chart.timeAt(x), this.chart.timeAt(x), inTrack);
    const found = under.length ? under : spans.between(this.chart.timeAt(x - 2), this.chart.timeAt(x + 2), inTrack);
    return found.map((index) => spans.at(index));
  }

  linesAt(x, y) {
    const { rows } = this.painter;
    const track = rows.trackAt(y);
    if (track < 0) {
      const held = this.memory && y > rows.total && this.chart.memoryColumns[Math.round(x - this.chart.left)];
      if (!held) return [];
      const lines = this.memory.kinds.map(([kind], number) => `${kind}: ${size(held[number])}`);
      return [`Memory of worker ${this.memory.rank}, the fullest, as counted after each pass`, ...lines.reverse()];
    }
    const row = rows.all[track >> 1];
    const found = x < this.chart.left ? [] : this.spansAt(x, track);
    if (row.ranks.length > 1) {
      const inPhase = (phase) => new Set(found.filter((span) => span.phase === phase).map((span) => span.rank));
      const phases = [...new Set(found.map((span) => span.phase))];
      const lines = phases.map((phase) => `${phase}: ${inPhase(phase).size}`);
      return [`${row.label}: ${row.ranks.length} ranks. Click to see each`, ...lines];
    }
    if (x < this.chart.left) return [`${row.label}, on ${row.ranks[0].host}`];
    const more = found.length > 4 ? [`and ${found.length - 4} more`] : [];
    return [...found.slice(0, 4).map(describe), ...more];
  }

  hover(x, y) {
    const lines = this.painter && x >= 0 ? this.linesAt(x, y) : [];
    this.tip.hidden = !lines.length;
    this.tip.textContent = lines.join("\n");
    const left = Math.max(Math.min(x + 12, this.root.clientWidth - this.tip.offsetWidth), 0);
    const top = this.canvas.offsetTop + y - this.tip.offsetHeight - 8;
    Object.assign(this.tip.style, { left: `${left}px`, top: `${top}px` });
  }

  click(x, y) {
    const track = this.painter.rows.trackAt(y);
    const row = this.painter.rows.all[track >> 1];
    if (row?.ranks.length > 1) return this.focusOn(row);
    const [span] = track >= 0 && x >= this.chart.left ? this.spansAt(x, track) : [];
    if (span) this.explain(span);
    else this.mark(null);
  }

  // To another track, or to the next or the previous span in this one.
  moveCursor(tracksDown, spansOn) {
    this.follow(false);
    const { spans, tracks, rows } = this.painter;
    const { start, end } = this.view;
    const time = this.cursor ? this.cursor.start : start;
    const byStart = (one, other) => spans.start[one] - spans.start[other];
    let track = this.cursor ? tracks[this.cursor.index] + tracksDown : 0;
    for (; track >= 0 && track < 2 * rows.all.length; track += tracksDown || Infinity) {
      const inView = spans.between(start, end, (index) => tracks[index] === track).sort(byStart);
      const next =
        this.cursor && spansOn
          ? inView[inView.indexOf(this.cursor.index) + spansOn]
          : (inView.find((index) => spans.end[index] > time) ?? inView.at(-1));
      if (next === undefined) continue;
      this.cursor = spans.at(next);
      this.say(describe(this.cursor));
      return this.redraw();
    }
  }

  // Marking spans

  say(sentence) {
    this.readout.textContent = sentence;
  }

  mark(marked, sentence = "") {
    this.marked = marked;
    if (!marked) this.cursor = null;
    if (this.painter) this.say(sentence || this.frame.note || (this.outline.has_stand_ins ? ALIKE : "") + HELP);
    this.redraw();
  }

  // Null if there are too many spans near the view.
  causesInView() {
    const { start, end } = this.view;
    const near = this.spans.between(2 * start - end, 2 * end - start);
    if (near.length <= MOST_TO_EXPLAIN) return new Causes(this.spans, near, this.outline);
    this.mark(null, "There are too many spans in view for that. Zoom in first.");
    return null;
  }

  explain(span) {
    const isWait = span.role === "worker" && (isWaiting(span) || COLLECTIVES.has(span.phase));
    const causes = isWait && this.causesInView();
    if (causes) {
      const { chain, sentence } = causes.ofWait(span);
      this.mark({ chain, indices: chain.map((each) => each.index) }, `${describe(span)}. ${sentence}`);
    } else if (!isWait) {
      this.mark(null, describe(span));
    }
    this.cursor = span;
  }

  showCriticalPath() {
    this.follow(false);
    const chain = this.causesInView()?.criticalPath(this.view.start, this.view.end);
    if (chain) this.mark({ chain, indices: chain.map((span) => span.index), isPath: true }, pathInWords(chain));
  }

  showEvidence() {
    if (!this.painter || !this.evidence?.rules) return;
    this.follow(false);
    this.markEvidence();
    this.moveTo(...this.evidence.during);
    this.canvas.focus();
  }

  // A rule gives, for some of a span's fields, the values that they may have.
  markEvidence() {
    const fits = (span, rule) => Object.entries(rule).every(([field, values]) => values.includes(span[field]));
    const isEvidence = (index) => this.evidence.rules.some((rule) => fits(this.spans.at(index), rule));
    const indices = this.spans.between(-Infinity, Infinity, isEvidence);
    this.mark({ indices, isEvidence: true }, `Marked: ${this.evidence.words}. Escape or a click clears that.`);
  }
}
