// The inner loops, as one table of functions for each instruction set.
//
// The files in isa/ are compiled with their own instruction-set flags. Anything that they share with other
// files must be plain data, or the linker could pick their copy of an inline function for everyone.
//
// Every loop keeps one rule: the arithmetic behind an output depends on that output's own row alone. Tile
// shapes decide which outputs are computed together, never the order of a sum. And all instruction sets do
// the same arithmetic: sums of integers are exact, and each operation on floats is one that IEEE 754 defines.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenloom {

constexpr int kLanes = 16;          // floats in a vector, on every instruction set
constexpr int kPanel = 32;          // outputs that are packed side by side; also the bits in a mask word
constexpr int kBlock = 32;          // inputs that share one scale
constexpr int kChunkBlocks = 16;    // of a panel, that stay in a core's first cache while rows pass by
constexpr int kPageTokens = 32;     // positions in a page of the KV cache
constexpr int kSegmentPages = 8;    // attention runs over segments of this many pages, at fixed positions
constexpr int kMaxHeadSize = 1024;  // bounds the loops' stack buffers
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kMaxTaps = 16;
constexpr int kConvolutionChannels = 256;  // in one task, and side by side in the state

// The last five have no block in GGUF that holds their values. Their rows come as in formats/block.h.
// clang-format off
#define TL_QUANTIZED_FORMATS(X)                                                       \
  X(Q8_0) X(Q5_0) X(Q4_0) X(Q2_0) X(Q1_0) X(Q5_1) X(Q4_1) X(TQ2_0) X(TQ1_0) X(MXFP4)  \
  X(Q6_K) X(Q5_K) X(Q4_K) X(Q3_K) X(Q2_K) X(IQ4_NL) X(IQ4_XS)                         \
  X(IQ3_S) X(IQ3_XXS) X(IQ2_S) X(IQ2_XS) X(IQ2_XXS) X(IQ1_M) X(IQ1_S)                 \
  X(INT8) X(INT4) X(UINT4_G32) X(UINT4_G128) X(NVFP4)
// clang-format on

#define TL_ENUMERATOR(name) k##name,
// No file has Q8_H. It is Q8_0 after a Hadamard transform of each block, which the inputs get too. The
// products stay the same, and an encoder's few huge activations no longer drown the others of their blocks.
enum class Format { kF32, kF16, kBF16, TL_QUANTIZED_FORMATS(TL_ENUMERATOR) kQ8_H };
#undef TL_ENUMERATOR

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
  const uint8_t* grid = nullptr;  // for the formats in formats/gguf_grids.h
};

// Rows of activations, ready to be multiplied by weights of one format: [chunk][row][block of the chunk].
struct Prepared {
  uint8_t* data;
  size_t block_bytes;
  size_t chunk_stride;
};

// Some blocks of some rows, on their way to being `Prepared`.
struct Preparation {
  Format format;    // of the weights
  const float* in;  // the first row's first block
  size_t stride;
  int rows;
  int first_block, blocks;
  Prepared out;                 // from the first row on
  bool high_precision = false;  // each row becomes two: the second holds what the first one's rounding lost
  const float* norm_weight = nullptr;  // for each column of a whole row, a factor
  float* squares = nullptr;            // with a norm: each block's sum of squares goes to [block][row]
  size_t squares_stride = 0;
};

// One panel times some prepared rows.
struct Product {
  const Packed* weights;
  int panel;
  Prepared inputs;
  int count;
  float* out;  // the panel's first output in the first row
  size_t out_stride;
  bool accumulate = false;
  const float* factors = nullptr;  // for each row, a factor of its outputs
  bool high_precision = false;     // as the rows were prepared
};

// How the KV cache holds a vector: as integers, with one scale in bf16 for each position and head.
enum class KVFormat { kInt16, kInt8 };

// The keys or the values of one head in a page: a line of scales, and then the integers. Those go in pairs
// along the sum that they are read for, so keys are [pair of dimensions][position][2], and values are
// [pair of positions][dimension][2].
struct KVPart {
  KVFormat format;
  int size;      // dimensions
  int stride;    // the same, with padding
  int rotation;  // a Hadamard transform turns each run of so many dimensions; 0 for none
  int offset;    // of the scales, in bytes from the head's start
  bool pairs_positions;
};

// A latent head stores only its keys, laid out as values. Its values are their first dimensions.
struct HeadLayout {
  KVPart keys, values;
  int bytes;
};

// One head's query against one segment.
//
// Its `state` sums up the segments so far: the weighted sum of values, padded to whole vectors; then the
// power of two by which the weights have been divided; then the sum of the weights.
struct Query {
  const int16_t* words;  // these two are from `prepare_query`
  float scale;
  int begin, end;  // the visible positions within the segment
  float* state;
  const float* biases = nullptr;  // for each position of the segment, what its score gains, in powers of two
};

constexpr float kLog2OfE = 1.44269504f;       // scores are in powers of two
constexpr float kPowerOfEmptyState = -1e30f;  // the rest of such a state is zero

// One KV head's share of a segment.
struct Segment {
  const HeadLayout* layout;
  const uint8_t* pages[kSegmentPages];
  const uint8_t* upcoming[kSegmentPages];  // what this thread is likely to read next; the rest are null
};

enum class ActivationKind {
  kIdentity,
  kSilu,
  kGelu,
  kSigmoid,
  kReluSquared,
  kClampedSwiglu,
  kGeluErf,
  kTanh
};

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
  // The outputs lie in one panel. Each row of `out` has room for whole blocks.
  void (*unpack_rows)(const Packed& packed, int first, int count, float* out);
  void (*prepare)(const Preparation& preparation);
  void (*multiply)(const Product& product);

  // These take any width, and touch nothing beyond it.
  void (*rms_norm)(const float* in, const float* weight, int width, float epsilon, float* out);
  void (*layer_norm)(const float* in, const float* weight, const float* bias, int width, float epsilon,
                     float* out);
  void (*clamp_row)(const float* in, float low, float high, int width, float* out);
  // The activation of `in`; times `up`, unless that is null.
  void (*activate)(const Activation& activation, const float* in, const float* up, int width, float* out);
  void (*add_scaled)(const float* in, float factor, int width, float* target);
  void (*scale)(float factor, int width, float* target);
  // cap * tanh(x / cap)
  void (*soft_cap)(float cap, int width, float* target);
  void (*rope)(float* row, int heads, int head_size, const float* cosines, const float* sines, int pairs);

  void (*store_kv)(const KVPart& part, const float* vector, int slot, uint8_t* head);
  // `words` needs room for twice the keys' stride, and kLanes more. Returns the query's scale.
  float (*prepare_query)(const HeadLayout& layout, const float* query, float scale, int16_t* words);
  // Adds a segment to each query's state.
  void (*attend)(const Segment& segment, const Query* queries, int count);
  // Adds a state of one segment to that of all before it, exactly as `attend` would have.
  void (*merge)(const HeadLayout& layout, const float* segment, float* state);
  // The sink is one more score, with no value.
  void (*finish_attention)(const HeadLayout& layout, const float* state, float sink, float* out);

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
  // The first index from `start` whose noise, as a fraction of 1, may be below its weight times `bound`; or
  // `count`.
  int (*next_contender)(const float* weights, int start, int count, uint64_t key, float bound);
  void (*apply_mask)(float* values, int count, const uint32_t* mask);
};

extern const Loops kPortableLoops;
extern const Loops kAvx2Loops;
extern const Loops kAvxVnniLoops;
extern const Loops kAvx512Loops;
extern const Loops kAvx512VnniLoops;
extern const Loops kNeonLoops;
extern const Loops kNeonI8mmLoops;

}  // namespace tokenloom
