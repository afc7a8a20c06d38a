// The inner loops, as one table of functions for each instruction set.
//
// The files in isa/ are compiled with their own instruction-set flags. Anything that they share with other
// files must be plain data, or the linker could pick their copy of an inline function for everyone.
//
// Every loop keeps one rule: the arithmetic behind an output depends on that output's own row alone. Tile
// shapes decide which outputs are computed together, never the order of a sum.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenloom {

constexpr int kLanes = 16;         // floats in a vector, on every instruction set
constexpr int kPanel = 32;         // outputs that are packed side by side; also the bits in a mask word
constexpr int kBlock = 32;         // inputs that share one scale
constexpr int kPageTokens = 32;    // positions in a page of the KV cache
constexpr int kSegmentPages = 8;   // attention runs over segments of this many pages, at fixed positions
constexpr int kMaxHeadSize = 512;  // bounds the loops' stack buffers
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;

enum class Format { kF32, kF16, kBF16, kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K };

// Weights in panels of kPanel outputs, padded with zeros to whole panels and blocks.
//
// A float panel is [input][output]. layout.h describes the quantized ones.
struct Packed {
  Format format;
  int outputs;
  int inputs;
  int blocks;
  size_t panel_bytes;
  uint8_t* data;
};

// A row-major matrix as a file stores it.
struct Source {
  Format format;
  const uint8_t* data;
};

// One panel times some rows that `prepare` made.
struct Product {
  const Packed* weights;
  int panel;
  const uint8_t* rows;
  size_t row_bytes;
  int count;
  bool high_precision;
  float* out;  // the panel's first output in the first row
  size_t out_stride;
  bool accumulate;
};

// One head's query against one segment. The result is the weighted sum of values, padded to whole vectors,
// then the highest score, then the sum of the weights.
struct Query {
  const float* vector;
  int begin, end;  // the visible positions within the segment
  float* partial;
};

// One KV head's share of a segment. Within a page, keys are [dimension][position] and the values that follow
// are [position][padded dimension].
struct Segment {
  const uint16_t* pages[kSegmentPages];
  int head_size;
  int padded_head_size;
  float scale;
};

struct Loops {
  const char* name;

  void (*pack)(const Source& source, const Packed& packed, int panel);
  void (*unpack_row)(const Packed& packed, int output, float* out);
  // Turns a row of inputs into what `multiply` reads. `high_precision` asks for about 16 bits instead of 8.
  size_t (*prepared_bytes)(const Packed& weights, bool high_precision);
  void (*prepare)(const Packed& weights, bool high_precision, const float* row, uint8_t* out);
  void (*multiply)(const Product& product);

  // Rows are padded with zeros to whole vectors.
  void (*rms_norm)(const float* in, const float* weight, int width, float epsilon, float* out);
  // SiLU, or GELU in its tanh form, of `gate`; times `up`.
  void (*glu)(const float* gate, const float* up, int width, bool gelu, float* out);
  void (*rope)(float* row, int heads, int head_size, const float* cosines, const float* sines, int pairs);

  void (*store_kv)(const float* key, const float* value, int head_size, int slot, uint16_t* page);
  void (*attend)(const Segment& segment, const Query* queries, int count);
  void (*merge)(const float* partials, int count, size_t stride, int head_size, float* out);

  // Logits have any length.
  float (*highest)(const float* values, int count);
  // The sum of exp(value - shift); the terms go to `out` unless it is null.
  double (*exp_sum)(const float* values, int count, float shift, float* out);
  // The first index from `start` whose value is above `bound`, or `count`.
  int (*next_above)(const float* values, int start, int count, float bound);
  void (*apply_mask)(float* values, int count, const uint32_t* mask);
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
extern const Loops kAvx512VnniLoops;
extern const Loops kNeonLoops;

}  // namespace tokenloom
