// Floats into panels, and any panel's rows back out.
#pragma once

namespace tokenloom {
namespace {

template <size_t Bytes>
void pack_floats(const Source& source, const Packed& packed, int panel) {
  uint8_t* out = packed.data + panel * packed.panel_bytes;
  const size_t inputs = static_cast<size_t>(packed.inputs);
  const uint8_t* first = source.data + panel * inputs * kPanel * Bytes;
  const int outputs = lesser(kPanel, packed.outputs - panel * kPanel);
  for (size_t k = 0; k < inputs; ++k) {
    for (int o = 0; o < outputs; ++o)
      memcpy(out + (k * kPanel + o) * Bytes, first + (o * inputs + k) * Bytes, Bytes);
  }
}

void pack_as_f16(const Source& source, const Packed& packed, int panel) {
  auto* out = reinterpret_cast<uint16_t*>(packed.data + panel * packed.panel_bytes);
  for (int block = 0; block < packed.blocks; ++block, out += kBlock * kPanel) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Columns columns(source, packed, panel * kPanel + lane, block);
      for (int k = 0; k < kBlock; ++k) store_f16(columns[k], out + k * kPanel + lane);
    }
  }
}

void pack(const Source& source, const Packed& packed, int panel) {
  using enum Format;
  if (packed.format == kQ8_0 || packed.format == kQ8_H)
    return quantize_plain<LayoutOf<kQ8_0>>(source, packed, panel);
  if (packed.format == kQ4_0) return quantize_plain<LayoutOf<kQ4_0>>(source, packed, panel);
  if (packed.format == kQ4_K) return quantize_runs<LayoutOf<kQ4_K>>(source, packed, panel);
  if (packed.format == kQ5_K) return quantize_runs<LayoutOf<kQ5_K>>(source, packed, panel);
  if (packed.format == kQ6_K) return quantize_runs<LayoutOf<kQ6_K>>(source, packed, panel);
  if (packed.format != source.format) return pack_as_f16(source, packed, panel);
  if (packed.format == kF32) return pack_floats<4>(source, packed, panel);
  pack_floats<2>(source, packed, panel);
}

TL_INLINE float element(Format format, const uint8_t* data, size_t index) {
  float lanes[kLanes];
  store(load_as(format, data, index / kLanes * kLanes), lanes);
  return lanes[index % kLanes];
}

template <class Sums>
void unpack_quantized(const Packed& packed, const uint8_t* panel, Unpacker<Sums> unpack, int zero, int first,
                      int count, float* out) {
  const Codebook& codebook = codebook_of(packed.format);
  const size_t stride = size_t(packed.blocks) * kBlock;
  UnpackedBlock<Sums> chunk[kChunkBlocks];
  for (int index = 0; index < packed.blocks; ++index, out += kBlock) {
    if (index % kChunkBlocks == 0)
      panel = unpack(panel, codebook, lesser(kChunkBlocks, packed.blocks - index), chunk);
    const UnpackedBlock<Sums>& block = chunk[index % kChunkBlocks];
    for (int output = first; output < first + count; ++output) {
      for (int group = 0; group < kBlock / 4; ++group) {
        const uint8_t* codes = block.lines[group][output / kLanes] + output % kLanes * 4;
        const float scale = block.scales[group * Sums::kParts / 8][output] * codebook.unit;
        float minimum = 0;
        if constexpr (Sums::kMinimums > 0)
          minimum = block.scales[block.kMinimums + group * Sums::kMinimums / 8][output];
        float* four = out + (output - first) * stride + 4 * group;
        for (int k = 0; k < 4; ++k) four[k] = scale * static_cast<float>(codes[k] - zero) - minimum;
      }
    }
  }
}

void unpack_rows(const Packed& packed, int first, int count, float* out) {
  const uint8_t* panel = packed.data + first / kPanel * packed.panel_bytes;
  if (is_quantized(packed.format)) {
    return with_layout(packed.format, [&]<class L>(L) {
      unpack_quantized<typename L::Sums>(packed, panel, unpack_blocks<L>, L::kZero, first % kPanel, count,
                                         out);
    });
  }
  for (int row = 0; row < count; ++row, out += packed.blocks * kBlock) {
    for (int k = 0; k < packed.inputs; ++k)
      out[k] = element(packed.format, panel, size_t{kPanel} * k + first % kPanel + row);
  }
}

}  // namespace
}  // namespace tokenloom
