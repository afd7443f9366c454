// The tensor is read as outer * n rows that restart every n rows. A block walks down `length` rows of C columns, a
// tile at a time. If lines are cut into pieces, a first launch totals each piece into `partials`.

constexpr int GROUPS = THREADS / C, ROWS = GROUPS * ITEMS;  // the threads of a column, and the height of a tile

struct Block {
  i64 inner, column, line, begin, rows;  // `begin` is in steps of the walk
  unsigned piece;
  bool is_idle;  // this thread, which lies beyond the last column. It reads that one, and writes nothing.

  __device__ explicit Block(const Job& job) : inner(C == 1 ? 1 : job.inner) {
    const unsigned strips = (inner + C - 1) / C, range = blockIdx.x / strips, pieces = job.pieces;
    const i64 own = (i64)(blockIdx.x % strips) * C + threadIdx.x % C;
    column = min(own, inner - 1), is_idle = own >= inner;
    piece = range % pieces, line = pieces > 1 ? range / pieces : range * (job.length / job.n);
    begin = line * job.n + piece * job.length;
    rows = min(job.length, (pieces > 1 ? line + 1 : job.outer) * job.n - begin);
  }
  __device__ Partial& partial(const Job& job, unsigned piece) const {
    return job.partials[(line * job.pieces + piece) * inner + column];
  }
};

// Joins the values of a column's threads in a fixed order. Every thread gets the result.
template <class Value, class Join> __device__ Value join_threads(Value mine, Join join) {
  __shared__ Value values[THREADS];
  values[threadIdx.x] = mine;
  __syncthreads();
#pragma unroll 1
  for (unsigned half = THREADS / 2; half >= C; half /= 2) {
    if (threadIdx.x < half) values[threadIdx.x] = join(values[threadIdx.x], values[threadIdx.x + half]);
    __syncthreads();
  }
  return values[threadIdx.x % C];
}

// A total needs no order: the folds commute, and an extreme knows its index. So the threads meet only at the end. They
// walk backward, which leaves the start of the piece in the cache for the scan, and stop at its last reset.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) total(const __grid_constant__ Job job) {
  constexpr int DEPTH = sizeof(In) <= 4 ? 2 * ITEMS : ITEMS, BATCH = GROUPS * DEPTH;
  const Block block(job);
  if (block.piece == job.pieces - 1) return;  // nothing comes after it, and all others are whole pairs of tiles
  const int direction = job.direction, g = threadIdx.x / C;
  const Column<In, STRIDED> x(job.x, job.x_layout, block.column, block.inner);
  const Column<bool, RESETS> resets(job.resets, job.reset_layout, block.column, block.inner);
  const Cursor cursor(job, block.column, block.line, block.piece * job.length);
  const Index last = job.length - BATCH + g;  // this thread's first row in the last batch

  Index reset = -1;
  if constexpr (RESETS) {
    for (Index low = last; low >= 0 && reset < 0; low -= BATCH) {
      bool is_reset[DEPTH];
      resets.read(is_reset, row_of(job, block.begin + low), GROUPS * direction);
#pragma unroll
      for (int u = 0; u < DEPTH; u++)
        if (is_reset[u]) reset = low + u * GROUPS;
    }
    reset = join_threads(reset, [](Index a, Index b) { return max(a, b); });
  }

  struct Total {
    State state;
    bool exists;
  } mine = {};
  for (Index low = last; low >= 0 && low + BATCH - GROUPS >= reset; low -= BATCH) {
    In loaded[DEPTH];
    x.read(loaded, row_of(job, block.begin + low), GROUPS * direction);
    State batch = {};
#pragma unroll
    for (int u = 0; u < DEPTH; u++) {
      const State next = State::of(cast<T>(loaded[u]), cursor.index(cursor.position + low + u * GROUPS));
      batch = u == 0 || (RESETS && low + (u - 1) * GROUPS < reset) ? next : batch.then(next);
    }
    mine = {mine.exists ? batch.then(mine.state) : batch, true};
  }
  mine = join_threads(mine, [direction](Total a, Total b) {
    if (!a.exists) return b;
    if (!b.exists) return a;
    const bool swaps = (index_of(b.state) - index_of(a.state)) * direction < 0;
    return Total{swaps ? b.state.then(a.state) : a.state.then(b.state), true};
  });
  if (g || block.is_idle) return;
  block.partial(job, block.piece) = {block.piece || reset >= 0 ? mine.state : cursor.resume(mine.state), reset >= 0};
}

__device__ inline State shuffle_up(State state, int distance) {
  unsigned words[sizeof(State) / 4];
  memcpy(words, &state, sizeof state);
#pragma unroll
  for (unsigned& word : words) word = __shfl_up_sync(ALL, word, distance);
  memcpy(&state, words, sizeof state);
  return state;
}

// Each thread brings the total of its rows, and whether the scan restarts among them. It gets the total of what lies
// above them in its column, and `running` moves on to the end of the tile. A barrier must lie between calls.
__device__ inline State scan_block(State mine, bool restarts, State& running) {
  __shared__ State totals[WARPS][C];
  __shared__ bool restarted[WARPS][C];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, c = lane % C;
  const unsigned column = (unsigned)(ALL / ((1ull << C) - 1)) << c;
  const unsigned starts = __ballot_sync(ALL, restarts) & column & (ALL >> (31 - lane));
  const int reach = starts ? 31 - __clz(starts) : 0;
#pragma unroll
  for (int d = C; d < 32; d *= 2) {
    State above = shuffle_up(mine, d);
    if (lane - d >= reach) mine = above.then(mine);
  }
  if (lane >= 32 - C) {
    totals[warp][c] = mine;
    restarted[warp][c] = starts;
  }
  __syncthreads();
  State prefix = running;
#pragma unroll
  for (int w = 0; w < WARPS; w++) {
    if (w == warp) prefix = running;
    running = restarted[w][c] ? totals[w][c] : running.then(totals[w][c]);
  }
  if (C == 32) return prefix;
  State above = shuffle_up(mine, C);
  return lane < C ? prefix : starts & ~(1u << lane) ? above : prefix.then(above);
}

// The state before this block's piece. Idle threads come first, so that a restart hides them.
__device__ inline State after_earlier_pieces(const Job& job, const Block& block) {
  const int g = threadIdx.x / C, each = (block.piece + GROUPS - 1) / GROUPS;
  const int stop = (int)block.piece - (GROUPS - 1 - g) * each, from = max(stop - each, 0);
  Partial mine = block.partial(job, from);
#pragma unroll 8
  for (int piece = from + 1; piece < stop; piece++) {
    const Partial next = block.partial(job, piece);
    mine = RESETS && next.restarts ? next : Partial{mine.state.then(next.state), mine.restarts};
  }
  State running = {};
  scan_block(mine.state, from == 0 || (RESETS && mine.restarts), running);
  return running;
}

// Neighbouring threads load and store neighbouring rows. In shared memory they trade them, so that each scans ITEMS
// rows that follow each other.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) scan(const __grid_constant__ Job job) {
  constexpr int CELLS = THREADS * (ITEMS + 1);
  __shared__ T tile[CELLS];
  __shared__ Index tile_at[State::indexed ? CELLS : 1];
  __shared__ bool tile_resets[RESETS ? CELLS : 1];
  const unsigned c = threadIdx.x % C, g = threadIdx.x / C;
  auto cell = [c](unsigned row) { return (row + row / ITEMS) * C + c; };  // padded against bank conflicts
  auto moved = [=](int u) { return GROUPS % ITEMS ? cell(u * GROUPS + g) : cell(g) + cell(u * GROUPS) - c; };
  auto scanned = [=](int u) { return cell(g * ITEMS) + u * C; };

  const Block block(job);
  const int direction = job.direction;
  const Column<In, STRIDED> x(job.x, job.x_layout, block.column, block.inner);
  const Column<bool, RESETS> resets(job.resets, job.reset_layout, block.column, block.inner);
  auto rows_left = [&](i64 done) { return block.is_idle ? 0 : (int)max(min(block.rows - done, (i64)ROWS), (i64)0); };
  auto to_move = [&](i64 done) { return (int)((rows_left(done) + GROUPS - 1 - g) / GROUPS); };
  In loaded[ITEMS] = {};
  bool loaded_resets[ITEMS] = {};
  auto load = [&](i64 row, i64 done) {
    x.read(loaded, row, GROUPS * direction, to_move(done));
    if (RESETS) resets.read(loaded_resets, row, GROUPS * direction, to_move(done));
  };
  i64 row = row_of(job, block.begin + g);
  load(row, 0);
  State running = block.piece ? after_earlier_pieces(job, block) : State{};

  const Index n = job.n;
  unsigned line_starts = 0;  // a bit for each of ITEMS rows, if the first of them starts a line
  for (i64 u = 0; u < ITEMS; u += n) line_starts |= 1u << u;
  const int height = n > ROWS ? ROWS + 1 : (int)n;  // as good as n for what lies within a tile
  Index position = block.piece * job.length + g * ITEMS % height;  // of the first row that this thread scans
  i64 line = block.line + g * ITEMS / height;
  for (i64 done = 0; done < block.rows; done += ROWS, row += ROWS * direction) {
#pragma unroll
    for (int u = 0; u < ITEMS; u++) {
      tile[moved(u)] = cast<T>(loaded[u]);  // the dynamic cast
      if constexpr (RESETS) tile_resets[moved(u)] = loaded_resets[u];
    }
    load(row + ROWS * direction, done + ROWS);
    __syncthreads();

    unsigned own_resets = 0;
    if constexpr (RESETS) {
#pragma unroll
      for (int u = 0; u < ITEMS; u++) own_resets |= (unsigned)tile_resets[scanned(u)] << u;
    }
    const Index to_start = position ? n - position : 0;
    const unsigned starts = own_resets | (to_start < ITEMS ? line_starts << to_start & ((1u << ITEMS) - 1) : 0);

    State own[ITEMS];
    Cursor cursor(job, block.column, line, position);
#pragma unroll
    for (int u = 0; u < ITEMS; u++, cursor.step()) {
      const State next = cursor.state_of(tile[scanned(u)], own_resets >> u & 1);
      own[u] = u == 0 || starts >> u & 1 ? next : own[u ? u - 1 : 0].then(next);
    }
    const State above = scan_block(own[ITEMS - 1], starts, running);
    Cursor again(job, block.column, line, position);
#pragma unroll
    for (int u = 0; u < ITEMS; u++, again.step()) {
      const State state = starts & ((2u << u) - 1) ? own[u] : above.then(own[u]);
      tile[scanned(u)] = state.result();
      if constexpr (State::indexed) tile_at[scanned(u)] = index_of(state);
      if ((int)g * ITEMS + u < rows_left(done)) again.leave_carry(state);
    }
    position += ROWS % height, line += ROWS / height;
    if (position >= n) position -= n, line++;
    __syncthreads();

    const i64 step = GROUPS * direction * block.inner;
    i64 offset = row * block.inner + block.column;
#pragma unroll
    for (int u = 0; u < ITEMS; u++, offset += step)
      if (u < to_move(done)) {
        job.values[offset] = tile[moved(u)];
        if constexpr (State::indexed) job.indices[offset] = tile_at[moved(u)];
      }
  }
}
