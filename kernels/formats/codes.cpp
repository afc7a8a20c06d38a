#include "codes.h"

namespace tokenloom {
namespace {

// Either side may be transposed, so the work goes in tiles that suit the cache both ways.
constexpr int kTileRows = 32, kTileCodes = 128;

bool are_below(std::span<const int32_t> indices, int64_t bound) {
  return std::ranges::all_of(indices, [&](int32_t index) { return 0 <= index && index < bound; });
}

int tiles_of(int64_t rows) { return static_cast<int>((rows + kTileRows - 1) / kTileRows); }

// The arguments are copies, since a store of a byte could otherwise change any of them.
void unpack_stretch(const uint32_t* word, int64_t word_stride, int bits, std::span<const int32_t> places,
                    uint8_t* out, int64_t out_stride) {
  uint64_t held = 0;
  int held_bits = 0;
  int64_t next = 0;
  for (const int32_t place : places) {
    if (held_bits < bits) {
      held |= uint64_t{word[next++ * word_stride]} << held_bits;
      held_bits += 32;
    }
    out[place * out_stride] = static_cast<uint8_t>(held & ((1u << bits) - 1));
    held >>= bits;
    held_bits -= bits;
  }
}

}  // namespace

void unpack_codes(ThreadPool& pool, View<const uint32_t> words, int bits, std::span<const int32_t> places,
                  View<uint8_t> out) {
  const int64_t count = std::ssize(places);
  require(1 <= bits && bits <= 8 && count * bits <= words.columns * 32, "the codes do not fit their words");
  require(words.rows == out.rows && are_below(places, out.columns), "a code has no place");
  pool.each(tiles_of(out.rows), [&](int tile) {
    const int64_t first_row = int64_t{tile} * kTileRows, end_row = std::min(first_row + kTileRows, out.rows);
    for (int64_t first = 0; first < count; first += kTileCodes) {
      const auto own = places.subspan(first, std::min<int64_t>(kTileCodes, count - first));
      for (int64_t row = first_row; row < end_row; ++row)
        unpack_stretch(&words(row, first * bits / 32), words.column_stride, bits, own, &out(row, 0),
                       out.column_stride);
    }
  });
}

void scale_codes(ThreadPool& pool, View<const uint8_t> codes, const Scaling& scaling, View<float> out) {
  const auto& [values, groups, scales, zeros] = scaling;
  require(values.size() == 256 && out.rows == codes.rows && out.columns == codes.columns &&
              scales.rows == codes.rows && zeros.rows == codes.rows && zeros.columns == scales.columns,
          "the codes and their scales differ in shape");
  require(std::ssize(groups) == codes.columns && are_below(groups, scales.columns), "a code has no group");
  pool.each(tiles_of(out.rows), [&](int tile) {
    const int64_t first_row = int64_t{tile} * kTileRows, end_row = std::min(first_row + kTileRows, out.rows);
    for (int64_t row = first_row; row < end_row; ++row) {
      for (int64_t k = 0; k < out.columns; ++k) {
        const int32_t group = scaling.groups[k];
        out(row, k) =
            (scaling.values[codes(row, k)] - scaling.zeros(row, group)) * scaling.scales(row, group);
      }
    }
  });
}

}  // namespace tokenloom
