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

constexpr int kLanes = 16;          // floats in a vector, on every instruction set
constexpr int kPanel = 32;          // outputs that are packed side by side; also the bits in a mask word
constexpr int kBlock = 32;          // inputs that share one scale
constexpr int kPageTokens = 32;     // positions in a page of the KV cache
constexpr int kSegmentPages = 8;    // attention runs over segments of this many pages, at fixed positions
constexpr int kMaxHeadSize = 1024;  // bounds the loops' stack buffers
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kMaxTaps = 16;
constexpr int kConvolutionChannels = 256;  // in one task, and side by side in the state

enum class Format { kF32, kF16, kBF16, kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K, kMXFP4 };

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

// One KV head's share of a page. Keys are [dimension][position], and the values that follow are
// [position][value_stride]. A latent head has only the second part, which then holds the keys.
struct HeadLayout {
  int key_size;
  int value_size;
  int values_at;  // 0 in a latent head
  int value_stride;
};

// One KV head's share of a segment.
struct Segment {
  const uint16_t* pages[kSegmentPages];
  HeadLayout layout;
  float scale;
};

enum class ActivationKind { kIdentity, kSilu, kGelu, kSigmoid, kReluSquared, kClampedSwiglu };

struct Activation {
  ActivationKind kind;
  float alpha = 0;  // these two are for kClampedSwiglu
  float limit = 0;
};

// One row of a recurrent operation. One that is only replayed has no output.
struct RecurrentRow {
  const float* inputs[3];
  float* out;
};

// Causal, and of each channel by itself.
struct Convolution {
  const float*
      weights;  // for each kLanes channels: a vector for each tap, the oldest first, and then the bias
  int taps;
  bool silu;
};

// One head of a gated delta rule or of Mamba-2. A row's inputs are its queries, keys and values; each head's
// step; and for the delta rule each head's beta.
struct ScanHead {
  int index;
  bool is_delta_rule;
  int key_size, value_size;
  int query_at, key_at, value_at;
  float rate;  // negative: the state decays by exp(rate * step)
  float step_bias, least_step, most_step;
  float skip;  // Mamba's D
};

struct Loops {
  const char* name;

  void (*pack)(const Source& source, const Packed& packed, int panel);
  void (*unpack_row)(const Packed& packed, int output, float* out);
  // Turns a row of inputs into what `multiply` reads. `high_precision` asks for about 16 bits instead of 8.
  size_t (*prepared_bytes)(const Packed& weights, bool high_precision);
  void (*prepare)(const Packed& weights, bool high_precision, const float* row, uint8_t* out);
  void (*multiply)(const Product& product);

  // These take any width, and touch nothing beyond it.
  void (*rms_norm)(const float* in, const float* weight, int width, float epsilon, float* out);
  // The activation of `in`; times `up`, unless that is null.
  void (*activate)(const Activation& activation, const float* in, const float* up, int width, float* out);
  void (*add_scaled)(const float* in, float factor, int width, float* target);
  void (*scale)(float factor, int width, float* target);
  // cap * tanh(x / cap)
  void (*soft_cap)(float cap, int width, float* target);
  void (*rope)(float* row, int heads, int head_size, const float* cosines, const float* sines, int pairs);

  void (*store_kv)(const HeadLayout& layout, const float* key, const float* value, int slot, uint16_t* page);
  void (*attend)(const Segment& segment, const Query* queries, int count);
  void (*merge)(const float* partials, int count, size_t stride, int value_size, float sink, float* out);

  // The state is the last taps - 1 rows of these channels.
  void (*convolve)(const Convolution& layer, int first, int channels, float* state, const RecurrentRow* rows,
                   int count);
  void (*scan)(const ScanHead& head, float* state, const RecurrentRow* rows, int count);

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
