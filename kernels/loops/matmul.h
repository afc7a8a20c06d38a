// Rows of activations times a panel of weights.
//
// A few rows read the panel as it is packed, and wait on memory. Many rows wait on arithmetic, so for them
// each chunk of the panel is unpacked once, and stays in the first cache while they pass by. Either way, an
// output is the same sum over the same blocks in the same order.
#pragma once

namespace tokenloom {
namespace {

constexpr int kMostRows = 192;  // in one pass over a panel; a multiple of every tile's height
using PanelSums = float[kPanel];

// Each pass over some weights fetches its share of those that come next, so memory stays busy while the core
// computes.
//
// A core's own prefetcher runs only so far ahead within one page of memory. Going through several pages side
// by side keeps more reads in flight, which gives a fifth more bandwidth than going through them in order.
class Lookahead {
 public:
  static constexpr size_t kStreams = 4, kPageBytes = 4096, kWindow = kStreams * kPageBytes;

  // Each `advance` covers `bytes` more. A line may be fetched up to a window sooner or later than its turn.
  TL_INLINE Lookahead(const uint8_t* from, size_t bytes)
      : due_(reinterpret_cast<uintptr_t>(from)), next_((due_ + kStep - 1) / kStep * kStep), bytes_(bytes) {}

  TL_INLINE void advance() {
    for (due_ += bytes_; next_ < due_; next_ += kStep) {
      const uintptr_t line = next_ / kWindow * kWindow + next_ % kWindow / kStreams;
      TL_UNROLL for (size_t page = 0; page < kStreams; ++page)
          fetch(reinterpret_cast<const void*>(line + page * kPageBytes));
    }
  }

 private:
  static constexpr size_t kStep = kStreams * kLine;

  uintptr_t due_, next_;
  size_t bytes_;
};

// The integer sums of a tile over some groups of four inputs.
template <class D, int Groups, int Rows, int Vecs, class Codes, class Values, class Start>
TL_INLINE void sum_by_fours(Ints (&sums)[Rows][Vecs], const Codes& codes, const Values& values,
                            const Start& start) {
  TL_UNROLL for (int r = 0; r < Rows; ++r) {
    TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = D::start(start(r));
  }
  TL_UNROLL for (int group = 0; group < Groups; ++group) {
    decltype(D::weights(codes(0, 0))) weights[Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) weights[v] = D::weights(codes(v, group));
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) D::add(sums[r][v], weights[v], values(r, group));
    }
  }
}

// The finished sums, where those in 16 bits have to be widened after every few groups.
template <class D, int Groups, int WordGroups, int Rows, int Vecs, class Codes, class Values, class Start>
TL_INLINE void sum_in_stretches(Ints (&sums)[Rows][Vecs], const Codes& codes, const Values& values,
                                const Start& start) {
  TL_UNROLL for (int first = 0; first < Groups; first += WordGroups) {
    Ints words[Rows][Vecs];
    sum_by_fours<D, WordGroups>(
        words, [&](int v, int group) TL_LAMBDA { return codes(v, first + group); },
        [&](int r, int group) { return values(r, first + group); }, start);
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) {
        if (first == 0) sums[r][v] = splat_int(start(r));
        D::add_widened(sums[r][v], words[r][v]);
      }
    }
  }
}

// `inputs` is the block of the tile's first row.
template <class Sums, int Rows, int Vecs, class Block>
TL_INLINE void add_block(Tile<Rows, Vecs>& tile, const Block& block, int half, const InputBlock* inputs) {
  using D = Dot<Sums::kCodeBits>;
  constexpr int kGroups = kBlock / 4 / Sums::kParts;
  constexpr bool kIsInStretches = Sums::kSummedInputs == 4 && requires { typename D::InWords; };
  const auto input = [&](int r) -> const InputBlock& { return inputs[r * kChunkBlocks]; };
  TL_UNROLL for (int part = 0; part < Sums::kParts; ++part) {
    const auto codes = [&](int v, int group)
                           TL_LAMBDA { return block.codes(half + v, part * kGroups + group); };
    const auto values = [&](int r, int group) { return input(r).values + 4 * (part * kGroups + group); };
    const auto start = [&](int r) { return Sums::kMinimums > 0 ? kSumBiasBits : input(r).starts[part]; };
    Ints sums[Rows][Vecs];
    if constexpr (Rows > 1 && requires { D::kTakesRowsInPairs; }) {
      D::template sum_in_pairs<Rows, kGroups>(sums, codes, values, start);
    } else if constexpr (kIsInStretches) {
      sum_in_stretches<typename D::InWords, kGroups, 2>(sums, codes, values, start);
    } else {
      sum_by_fours<D, kGroups>(sums, codes, values, start);
    }
    // The sums and the tile fill most registers. With one factor applied to them all before the next is
    // loaded, nothing has to be spilled.
    Vec scaled[Rows][Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) {
      const Vec scale = block.scale(half + v, part), unbias = block.unbias(half + v, part);
      TL_UNROLL for (int r = 0; r < Rows; ++r) scaled[r][v] =
          fma(as_floats(kIsInStretches ? sums[r][v] : D::finish(sums[r][v], start(r))), scale, unbias);
    }
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(input(r).scale);
      TL_UNROLL for (int v = 0; v < Vecs; ++v) tile.sums[r][v] = fma(scaled[r][v], factor, tile.sums[r][v]);
    }
    if constexpr (Sums::kParts > 1)
      forget_loads();  // there is no room to keep the inputs' scales for the next part
  }
  TL_UNROLL for (int part = 0; part < Sums::kMinimums; ++part) {
    tile.add([&](int r) { return input(r).negated_sums[part]; },
             [&](int v) { return block.minimum(half + v, part); });
  }
}

template <int Rows, int Vecs>
TL_INLINE void store_tile(const Tile<Rows, Vecs>& tile, int half, PanelSums* sums) {
  tile.each([&](int r, int v, Vec sum) { store(sum, sums[r] + (half + v) * kLanes); });
}

template <class L>
struct QuantizedTiles {
  static constexpr int kRows = Dot<L::kCodeBits>::kRows;
  static constexpr int kWholePanelRows = Dot<L::kCodeBits>::kWholePanelRows;

  template <int Rows, int Vecs>
  static void run(const Packed& weights, const uint8_t* panel, Prepared rows, int half, Lookahead ahead,
                  PanelSums* sums) {
    const int blocks = weights.blocks;
    Tile<Rows, Vecs> tile;
    PackedBlock<L> block(panel, codebook_of(weights.format));
    for (int first = 0; first < blocks; first += kChunkBlocks, rows.data += rows.chunk_stride) {
      const auto* inputs = reinterpret_cast<const InputBlock*>(rows.data);
      for (const auto* end = inputs + lesser(kChunkBlocks, blocks - first); inputs < end;
           ++inputs, block.advance()) {
        ahead.advance();
        add_block<typename L::Sums>(tile, block, half, inputs);
      }
    }
    store_tile(tile, half, sums);
  }
};

template <Format F>
struct FloatTiles {
  static constexpr int kRows = kFloatRows;
  static constexpr int kWholePanelRows = kFloatRows * kFloatVecs / 2;

  template <int Rows, int Vecs>
  static void run(const Packed& weights, const uint8_t* panel, Prepared rows, int half, Lookahead ahead,
                  PanelSums* sums) {
    Tile<Rows, Vecs> tile;
    for (int block = 0; block < weights.blocks; ++block) {
      const float* inputs = reinterpret_cast<const float*>(block_at(rows, 0, block));
      ahead.advance();
      for (size_t k = 0; k < kBlock; ++k) {
        tile.add(
            [&](int r) { return inputs[r * kChunkBlocks * kBlock + k]; },
            [&](int v) { return load_as<F>(panel, (block * kBlock + k) * kPanel + (half + v) * kLanes); });
      }
    }
    store_tile(tile, half, sums);
  }
};

// For a few rows: each tile of them goes through the whole panel.
template <class Tiles>
void sum_packed(const Packed& weights, const uint8_t* panel, Prepared rows, int count, bool looks_ahead,
                PanelSums* sums) {
  const int tiles = (count + Tiles::kRows - 1) / Tiles::kRows;
  const int tallest = (count + tiles - 1) / tiles;
  const int passes = tiles * (tallest <= Tiles::kWholePanelRows ? 1 : 2);
  const int blocks = weights.blocks;
  const size_t share_bytes = looks_ahead ? weights.panel_bytes / size_t(blocks * passes) + 1 : 0;
  // Of several passes, the first needs the whole panel.
  const uint8_t* unfetched = panel + Lookahead::kWindow + (passes > 1 ? weights.panel_bytes : 0);
  const auto share = [&] {
    const Lookahead ahead(unfetched, share_bytes);
    unfetched += share_bytes * blocks;
    return ahead;
  };
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = count * tile / tiles;
    const Prepared own = from_row(rows, row);
    with_count<Tiles::kRows>(count * (tile + 1) / tiles - row, [&](auto height) {
      constexpr int kHeight = decltype(height)::value;
      if constexpr (kHeight <= Tiles::kWholePanelRows) {
        if (passes == tiles)
          return Tiles::template run<kHeight, 2>(weights, panel, own, 0, share(), sums + row);
      }
      if constexpr (Tiles::kWholePanelRows < Tiles::kRows) {
        for (int half = 0; half < 2; ++half)
          Tiles::template run<kHeight, 1>(weights, panel, own, half, share(), sums + row);
      }
    });
  }
}

// Where the sums are going to go. Those lines are far apart, so the processor would not fetch them by itself.
struct Destination {
  const float* first;
  size_t stride;

  TL_INLINE void fetch_row(int row) const {
    fetch_far(first + row * stride);
    fetch_far(first + row * stride + kLanes);
  }
};

// For whole tiles of many rows: all of them go through one chunk of the panel, and then through the next.
template <class Sums>
void sum_unpacked(const Packed& weights, const uint8_t* panel, Unpacker<Sums> unpack, Prepared rows,
                  int count, Destination out, PanelSums* sums) {
  using D = Dot<Sums::kCodeBits>;
  constexpr int kRows = D::kRows, kVecs = D::kWholePanelRows == kRows ? 2 : 1;
  const int passes = count / kRows * 2 / kVecs;
  const int lines = (static_cast<int>(weights.panel_bytes / weights.blocks / kLine) + passes) / passes;
  UnpackedBlock<Sums> chunk[kChunkBlocks];
  for (int first = 0; first < weights.blocks; first += kChunkBlocks) {
    const int blocks = lesser(kChunkBlocks, weights.blocks - first);
    panel = unpack(panel, codebook_of(weights.format), blocks, chunk);
    const uint8_t* next = panel;
    const uint8_t* const last = next + weights.panel_bytes / weights.blocks * kChunkBlocks;
    for (int row = 0; row < count; row += kRows) {
      const auto* inputs = reinterpret_cast<const InputBlock*>(block_at(rows, row, first));
      if (first + blocks == weights.blocks) {
        TL_UNROLL for (int r = 0; r < kRows; ++r) out.fetch_row(row + r);
      }
      for (int half = 0; half < 2; half += kVecs) {
        Tile<kRows, kVecs> tile;
        if (first > 0) tile.read([&](int r, int v) { return load(sums[row + r] + (half + v) * kLanes); });
        for (int b = 0; b < blocks; ++b) {
          for (int line = 0; line < lines && next < last; ++line, next += kLine) fetch_far(next);
          const auto* coming = reinterpret_cast<const uint8_t*>(inputs + kRows * kChunkBlocks + kRows * b);
          TL_UNROLL for (size_t at = 0; at < kRows * sizeof(InputBlock); at += kLine) fetch(coming + at);
          add_block<Sums>(tile, chunk[b], half, inputs + b);
        }
        store_tile(tile, half, sums + row);
      }
    }
  }
}

void sum_panel(const Packed& weights, const uint8_t* panel, Prepared rows, int count, Destination out,
               PanelSums* sums) {
  if (weights.format == Format::kF32)
    return sum_packed<FloatTiles<Format::kF32>>(weights, panel, rows, count, true, sums);
  if (weights.format == Format::kF16)
    return sum_packed<FloatTiles<Format::kF16>>(weights, panel, rows, count, true, sums);
  if (weights.format == Format::kBF16)
    return sum_packed<FloatTiles<Format::kBF16>>(weights, panel, rows, count, true, sums);
  with_layout(weights.format, [&]<class L>(L) {
    constexpr int kRows = QuantizedTiles<L>::kRows, kWorthUnpacking = 24;
    const int whole = count < kWorthUnpacking ? 0 : count / kRows * kRows;
    if (whole > 0) sum_unpacked<typename L::Sums>(weights, panel, unpack_blocks<L>, rows, whole, out, sums);
    if (whole < count)
      sum_packed<QuantizedTiles<L>>(weights, panel, from_row(rows, whole), count - whole, whole == 0,
                                    sums + whole);
  });
}

void multiply(const Product& product) {
  const Product job = product;  // a copy, which no store to the outputs can change
  const uint8_t* panel = job.weights->data + job.panel * job.weights->panel_bytes;
  const int planes = job.high_precision ? 2 : 1;
  const float unit = codebook_of(job.weights->format).unit;
  alignas(kLine) PanelSums sums[kMostRows];
  for (int first = 0; first < job.count; first += kMostRows / planes) {
    const int count = lesser(kMostRows / planes, job.count - first);
    const Destination destination{job.out + first * job.out_stride, job.out_stride / planes};
    sum_panel(*job.weights, panel, from_row(job.inputs, first * planes), count * planes, destination, sums);
    for (int row = 0; row < count; ++row) {
      float* out = job.out + (first + row) * job.out_stride;
      TL_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
        Vec sum = load(sums[row * planes] + column);
        if (job.high_precision) sum = sum + load(sums[row * planes + 1] + column);
        if (unit != 1) sum = sum * splat(unit);
        if (job.factors != nullptr) sum = sum * splat(job.factors[first + row]);
        store(job.accumulate ? load(out + column) + sum : sum, out + column);
      }
    }
  }
}

}  // namespace
}  // namespace tokenloom
