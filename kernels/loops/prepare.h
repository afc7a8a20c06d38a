// Rows of activations, into what a product reads.
#pragma once

namespace tokenloom {
namespace {

// Adds up the lanes whose products share a sum in 16 bits: two neighbours from each of one, two or four
// groups.
template <int Lanes>
TL_INLINE Vec sum_in_words(Vec x) {
  x = x + exchange<1>(x);
  if constexpr (Lanes >= 4) x = x + exchange<4>(x);
  if constexpr (Lanes >= 8) x = x + exchange<8>(x);
  return x;
}

// What the range of a block's inputs has to cover. Codes are never negative, so a sum of products is largest
// where all the positive inputs meet the highest code, or all the negative ones. Once rounded, those may add
// up to 128 of two inputs, for codes up to 255; 135 of four, for 241; and 728 of sixteen, for 45.
template <class Sums>
TL_INLINE Vec reach(Vec low, Vec high) {
  constexpr int kInputs = Sums::kSummedInputs;
  const Vec each = max(abs(low), abs(high));
  const auto twice_larger_side = [](Vec sizes, Vec values) {
    return sum_in_words<kInputs>(sizes) + abs(sum_in_words<kInputs>(values));
  };
  if constexpr (kInputs == 2) return max(each, max(abs(sum_in_words<2>(low)), abs(sum_in_words<2>(high))));
  if constexpr (kInputs == 4)
    return max(each,
               max(twice_larger_side(abs(low), low), twice_larger_side(abs(high), high)) * splat(0.48f));
  if constexpr (kInputs == 16)
    return max(each, twice_larger_side(abs(low) + abs(high), low + high) * splat(0.089f));
  return each;
}

// Some blocks of inputs, and where each goes.
template <int N>
struct Blocks {
  Vec low[N], high[N];
  uint8_t* out[N];
};

// As `across_lanes`, for each vector.
template <int N, class Join>
TL_INLINE void across_lanes_of_each(Vec (&x)[N], const Join& join) {
  TL_UNROLL for (Vec& own : x) own = join(own, exchange<8>(own));
  TL_UNROLL for (Vec& own : x) own = join(own, exchange<4>(own));
  TL_UNROLL for (Vec& own : x) own = join(own, exchange<2>(own));
  TL_UNROLL for (Vec& own : x) own = join(own, exchange<1>(own));
}

// Each lane becomes its sum with the lane at this distance; the upper of the two, their difference.
template <int Distance, int N>
TL_INLINE void butterflies(Blocks<N>& blocks) {
  constexpr uint16_t kUpperLanes = 0xffff - 0xffff / ((1 << Distance) + 1);
  const Vec signs = if_bit(kUpperLanes, splat(-1.0f), splat(1.0f));
  TL_UNROLL for (Vec& own : blocks.low) own = fma(own, signs, exchange<Distance>(own));
  TL_UNROLL for (Vec& own : blocks.high) own = fma(own, signs, exchange<Distance>(own));
}

template <int N>
TL_INLINE void hadamard(Blocks<N>& blocks) {
  butterflies<1>(blocks);
  butterflies<2>(blocks);
  butterflies<4>(blocks);
  butterflies<8>(blocks);
  TL_UNROLL for (int i = 0; i < N; ++i) {
    const Vec difference = blocks.low[i] - blocks.high[i];
    blocks.low[i] = blocks.low[i] + blocks.high[i];
    blocks.high[i] = difference;
  }
}

// Leaves in the blocks what the rounding has lost. One block is a long chain in which each step waits for the
// last, so several take each step together.
template <class Sums, int N>
TL_INLINE void quantize(Blocks<N>& blocks, int zero) {
  constexpr float kRange = 127.0f;
  constexpr int kSums = Sums::kMinimums > 0 ? Sums::kMinimums : Sums::kParts;
  const auto add = [](Vec a, Vec b) { return a + b; };
  Vec largest[N], low_steps[N], high_steps[N], sums[N], second_sums[N];
  TL_UNROLL for (int i = 0; i < N; ++i) largest[i] = reach<Sums>(blocks.low[i], blocks.high[i]);
  across_lanes_of_each(largest, [](Vec a, Vec b) { return max(a, b); });
  float inverses[N];
  TL_UNROLL for (int i = 0; i < N; ++i) inverses[i] =
      first_lane(largest[i]) > 1e-30f ? kRange / first_lane(largest[i]) : 0.0f;
  TL_UNROLL for (int i = 0; i < N; ++i) {
    // The clamp only matters for NaN and infinity, which must not reach a conversion to integers.
    low_steps[i] = clamp(nearest(blocks.low[i] * splat(inverses[i])), -kRange, kRange);
    high_steps[i] = clamp(nearest(blocks.high[i] * splat(inverses[i])), -kRange, kRange);
    sums[i] = kSums == 1 ? low_steps[i] + high_steps[i] : low_steps[i];
    second_sums[i] = high_steps[i];
  }
  across_lanes_of_each(sums, add);
  if constexpr (kSums > 1) across_lanes_of_each(second_sums, add);
  TL_UNROLL for (int i = 0; i < N; ++i) {
    InputBlock& block = *reinterpret_cast<InputBlock*>(blocks.out[i]);
    const float scale = first_lane(largest[i]) * (1.0f / kRange);
    block.scale = scale;
    TL_UNROLL for (int part = 0; part < kSums; ++part) {
      const float sum = first_lane(part == 0 ? sums[i] : second_sums[i]);
      if constexpr (Sums::kMinimums > 0) {
        block.negated_sums[part] = -sum * scale;
      } else {
        block.starts[part] = kSumBiasBits - zero * static_cast<int32_t>(sum);
      }
    }
    store_integers(low_steps[i], block.values);
    store_integers(high_steps[i], block.values + kLanes);
    blocks.low[i] = fma(low_steps[i], splat(-scale), blocks.low[i]);
    blocks.high[i] = fma(high_steps[i], splat(-scale), blocks.high[i]);
  }
}

// Calls `encode(blocks)` for each block of N rows.
template <int N, class Encode>
TL_INLINE void prepare_rows(const Preparation& job, int first_row, const Encode& encode) {
  const int planes = job.high_precision ? 2 : 1;
  for (int block = job.first_block; block < job.first_block + job.blocks; ++block) {
    Blocks<N> blocks;
    TL_UNROLL for (int i = 0; i < N; ++i) {
      const float* in = job.in + (first_row + i) * job.stride + (block - job.first_block) * kBlock;
      blocks.low[i] = load(in);
      blocks.high[i] = load(in + kLanes);
    }
    if (job.norm_weight != nullptr) {
      Vec squares[N];
      TL_UNROLL for (int i = 0; i < N; ++i) {
        squares[i] = fma(blocks.high[i], blocks.high[i], blocks.low[i] * blocks.low[i]);
        blocks.low[i] = blocks.low[i] * load(job.norm_weight + block * kBlock);
        blocks.high[i] = blocks.high[i] * load(job.norm_weight + block * kBlock + kLanes);
      }
      across_lanes_of_each(squares, [](Vec a, Vec b) { return a + b; });
      TL_UNROLL for (int i = 0; i < N; ++i) job.squares[block * job.squares_stride + first_row + i] =
          first_lane(squares[i]);
    }
    if (job.format == Format::kQ8_H) hadamard(blocks);
    for (int plane = 0; plane < planes; ++plane) {
      TL_UNROLL for (int i = 0; i < N; ++i) blocks.out[i] =
          block_at(job.out, (first_row + i) * planes + plane, block);
      encode(blocks);
    }
  }
}

template <class Encode>
void prepare_blocks(const Preparation job, const Encode& encode) {
  int row = 0;
  for (; row + kFloatVecs <= job.rows; row += kFloatVecs) prepare_rows<kFloatVecs>(job, row, encode);
  for (; row < job.rows; ++row) prepare_rows<1>(job, row, encode);
}

template <class Sums>
void prepare_quantized(const Preparation& job, int zero) {
  prepare_blocks(job, [zero](auto& blocks) TL_LAMBDA { quantize<Sums>(blocks, zero); });
}

void prepare(const Preparation& job) {
  if (!is_quantized(job.format)) {
    return prepare_blocks(job, []<int N>(Blocks<N>& blocks) {
      for (int i = 0; i < N; ++i) {
        store(blocks.low[i], reinterpret_cast<float*>(blocks.out[i]));
        store(blocks.high[i], reinterpret_cast<float*>(blocks.out[i]) + kLanes);
      }
    });
  }
  with_layout(job.format, [&]<class L>(L) { prepare_quantized<typename L::Sums>(job, L::kZero); });
}

}  // namespace
}  // namespace tokenloom
