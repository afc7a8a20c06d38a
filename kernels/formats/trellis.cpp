#include "trellis.h"

namespace tokenloom {
namespace {

constexpr int kTile = 16, kRotation = 128;

// The padding keeps a column's values off each other's cache sets.
using Square = float[kRotation][kRotation + 4];

// A weight's code is the 16 bits up to its own last one. The ring is shared out evenly, and where that would
// leave half a bit, odd weights get the whole.
void decode_tile(const uint32_t* ring, int words, const float* values, int row, int column, Square& square) {
  for (int weight = 0; weight < kTile * kTile; ++weight) {
    const int end = (weight + 1) * words / 8, last = (end - 1) / 32;
    const uint64_t both = uint64_t{ring[last > 0 ? last - 1 : words - 1]} << 32 | ring[last];
    // The order in which a GPU's 32 threads hold a tile.
    const int thread = weight / 8, own = weight % 8;
    const int input = thread % 4 * 2 + own % 2 + own / 2 % 2 * 8, output = thread / 4 + own / 4 * 8;
    square[row + input][column + output] = values[both >> (-end & 31) & 0xffff];
  }
}

// Hadamard's transform down each column, not yet divided by the root of its size.
void rotate(Square& square) {
  for (int distance = 1; distance < kRotation; distance *= 2) {
    for (int row = 0; row < kRotation; ++row) {
      if (row & distance) continue;
      float* __restrict upper = square[row], * __restrict lower = square[row + distance];
      for (int k = 0; k < kRotation; ++k) {
        const float sum = upper[k] + lower[k];
        lower[k] = upper[k] - lower[k];
        upper[k] = sum;
      }
    }
  }
}

void transpose(Square& square) {
  for (int row = 0; row < kRotation; ++row) {
    for (int k = 0; k < row; ++k) std::swap(square[row][k], square[k][row]);
  }
}

}  // namespace

void decode_trellis(ThreadPool& pool, const Trellis& trellis, float* out) {
  const size_t inputs = trellis.input_scales.size(), outputs = trellis.output_scales.size();
  require(inputs > 0 && inputs % kRotation == 0 && outputs > 0 && outputs % kRotation == 0,
          "a trellis's sizes are multiples of 128");
  const size_t tiles = inputs / kTile * (outputs / kTile), words = trellis.words.size() / tiles;
  require(
      trellis.words.size() == tiles * words && 8 <= words && words <= 64 && trellis.values.size() == 65536,
      "a trellis has 1 to 8 bits for each weight");
  const size_t across = inputs / kRotation;
  pool.each(static_cast<int>(across * (outputs / kRotation)), [&](int task) {
    const size_t first_input = task % across * kRotation, first_output = task / across * kRotation;
    Square square;
    for (int row = 0; row < kRotation; row += kTile) {
      for (int column = 0; column < kRotation; column += kTile) {
        const size_t tile = (first_input + row) / kTile * (outputs / kTile) + (first_output + column) / kTile;
        decode_tile(&trellis.words[tile * words], int(words), trellis.values.data(), row, column, square);
      }
    }
    rotate(square);
    transpose(square);
    rotate(square);
    for (int row = 0; row < kRotation; ++row) {
      const float scale = trellis.output_scales[first_output + row] / kRotation;
      float* own = out + (first_output + row) * inputs + first_input;
      for (int k = 0; k < kRotation; ++k)
        own[k] = square[row][k] * scale * trellis.input_scales[first_input + k];
    }
  });
}

}  // namespace tokenloom
