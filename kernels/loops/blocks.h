// The codes and scales of quantized blocks, read where they lie in a panel or from an unpacked copy.
#pragma once

namespace tokenloom {
namespace {

// Of whole numbers below 256.
TL_INLINE Vec high_nibbles(Vec x) { return nearest(fma(x, splat(1.0f / 16), splat(-15.0f / 32))); }

// Walks the blocks of a panel.
template <class L>
class PackedBlock {
 public:
  TL_INLINE PackedBlock(const uint8_t* panel, const Codebook& codebook) : codebook_(codebook) {
    enter(panel);
  }

  TL_INLINE void advance() {
    steps_ += L::kStepBytes;
    codes_ += L::kCodeBytes;
    if (L::kRunBlocks == 1 || codes_ == run_ + L::kRunBytes) enter(codes_);
  }
  TL_INLINE const uint8_t* run() const { return run_; }

  // Of one group of four inputs, a byte each.
  TL_INLINE Bytes codes(int half, int group) const {
    const Bytes stored = stored_codes(codes_ + half * L::kHalfBytes, group);
    if constexpr (L::kStepsAreInCodes) return times_low_nibbles(stored, steps_of(half, group / 4));
    return L::kLooksUp ? look_up(codebook_.codes, stored) : stored;
  }

  TL_INLINE Vec scale(int half, int part) const {
    const uint8_t* steps = steps_of(half, part);
    if constexpr (L::kSteps == Steps::kNone || L::kStepsAreInCodes) return factor(half, 0);
    if constexpr (L::kSteps == Steps::kSigned) return load_i8(steps) * factor(half, 0);
    if constexpr (L::kSteps == Steps::kUnsigned) return load_u8(steps) * factor(half, 0);
    if constexpr (L::kSteps == Steps::kPowersOfTwo)
      return times_power_of_two(splat(1.0f), max(load_u8(steps) - splat(128.0f), splat(-126.0f)));
    if constexpr (L::kSteps == Steps::kE5M3)
      return load_e5m3(steps) * load_as<Format::kF32>(run_, half * kLanes);
  }

  TL_INLINE Vec minimum(int half, int part) const {
    if constexpr (L::kMinimum == Minimum::kZeroPoint) return factor(half, 0) * factor(half, 1);
    if constexpr (L::kSteps == Steps::kUnsigned) return load_u8(steps_of(half, 1)) * factor(half, 1);
    if constexpr (L::kSteps == Steps::kNibbles)
      return high_nibbles(load_u8(steps_of(half, part))) * factor(half, 1);
    return factor(half, 1);
  }

  // Cancels kSumBias. A scale has at most 22 significant bits, so the product is exact.
  TL_INLINE Vec unbias(int half, int part) const { return scale(half, part) * splat(-kSumBias); }

 private:
  TL_INLINE void enter(const uint8_t* run) {
    run_ = run;
    steps_ = run + L::kStepsAt;
    codes_ = run + L::kCodesAt;
  }
  TL_INLINE const uint8_t* steps_of(int half, int row) const { return steps_ + row * kPanel + half * kLanes; }
  TL_INLINE Vec factor(int half, int line) const {
    return load_as<Format::kF16>(run_, line * kPanel + half * kLanes);
  }

  TL_INLINE static Bytes stored_codes(const uint8_t* lines, int group) {
    constexpr int kBits = L::kBits;
    const auto bits = [&](int line, int shift, char mask)
                          TL_LAMBDA { return bits_of(load_bytes(lines + line * kLine), shift, mask); };
    if constexpr (kBits == 8) return load_bytes(lines + group * kLine);
    if constexpr (kBits == 2) return bits(group / 4, group % 4 * 2, 3);
    if constexpr (kBits == 3)
      return group < 6 ? bits(group / 2, group % 2 * 3, 7) : bits(group - 6, 6, 3) | bits(2, group - 2, 4);
    const Bytes low = bits(group / 2, group % 2 * 4, 15);
    if constexpr (kBits == 4) return low;
    const int bit = group * (kBits - 4);
    return low | bits(4 + bit / 8, bit % 8 - 4, kBits == 5 ? 0x10 : 0x30);
  }

  const Codebook& codebook_;
  const uint8_t *run_, *steps_, *codes_;
};

// The same, with a byte for each code and a float for each scale.
template <class Sums>
struct alignas(kLine) UnpackedBlock {
  uint8_t lines[kBlock / 4][2][kLine];
  static constexpr int kUnbiases = Sums::kParts,
                       kMinimums = 2 * Sums::kParts;  // where they begin among these
  float scales[kMinimums + Sums::kMinimums][kPanel];

  template <class L>
  TL_INLINE void fill(const PackedBlock<L>& packed) {
    TL_UNROLL for (int half = 0; half < 2; ++half) {
      TL_UNROLL for (int group = 0; group < kBlock / 4; ++group)
          store_bytes(packed.codes(half, group), lines[group][half]);
      TL_UNROLL for (int part = 0; part < Sums::kParts; ++part) {
        const Vec scale = packed.scale(half, part), unbias = packed.unbias(half, part);
        store(scale, scales[part] + half * kLanes);
        store(unbias, scales[kUnbiases + part] + half * kLanes);
      }
      TL_UNROLL for (int part = 0; part < Sums::kMinimums; ++part)
          store(packed.minimum(half, part), scales[kMinimums + part] + half * kLanes);
    }
  }
  TL_INLINE Bytes codes(int half, int group) const { return load_bytes(lines[group][half]); }
  TL_INLINE Vec scale(int half, int part) const { return load(scales[part] + half * kLanes); }
  TL_INLINE Vec unbias(int half, int part) const { return load(scales[kUnbiases + part] + half * kLanes); }
  TL_INLINE Vec minimum(int half, int part) const { return load(scales[kMinimums + part] + half * kLanes); }
};

// Unpacks some blocks of a panel, from one that begins a run. Returns where the next run begins.
template <class Sums>
using Unpacker = const uint8_t* (*)(const uint8_t* run, const Codebook&, int count, UnpackedBlock<Sums>* out);

template <class L>
const uint8_t* unpack_blocks(const uint8_t* run, const Codebook& codebook, int count,
                             UnpackedBlock<typename L::Sums>* out) {
  PackedBlock<L> packed(run, codebook);
  for (int block = 0; block < count; ++block, packed.advance()) out[block].fill(packed);
  return packed.run();
}

}  // namespace
}  // namespace tokenloom
