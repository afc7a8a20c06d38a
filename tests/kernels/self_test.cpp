// Tests the kernels without Python, so that they can run under an emulator or a sanitizer. Each instruction
// set has to give the portable one's bits, under any chunking and thread count. The lines that begin with
// `hash` have to be the same on every machine.
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>

#include "dispatch.h"
#include "formats/block.h"
#include "formats/stored.h"
#include "formats/trellis.h"
#include "portable_math.h"
#include "program.h"
#include "sampling.h"
#include "select.h"

namespace tokenloom {
namespace {

using Floats = std::vector<float>;

constexpr int kInner = 20, kVocabulary = 50, kTokens = 264;
constexpr int kExperts = 4, kPagesEach = ceil_div(kTokens, kPageTokens);
// A second sequence has the same tokens up to here, which is inside a page.
constexpr int kCommon = 7 * kPageTokens + 5;

struct Variant {
  Format format;
  KVFormat kv_format;
  int head_size;  // 20 leaves part of a vector empty, and 32 is rotated in an 8-bit cache
};

// Roughly normal. It is made from integers, since the library's distributions differ between systems.
Floats noise(size_t count, float scale, unsigned seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) {
    int sum = 0;
    for (int term = 0; term < 3; ++term) sum += static_cast<int>(random() >> 16) - 32768;
    value = static_cast<float>(sum) / 32768 * scale;
  }
  return values;
}

// Layers that use every operation, and every kind of cache. Returns the buffer of the result.
int build_model(Cpu& cpu, Cache& cache, Program& program, const Variant& variant) {
  const int head_size = variant.head_size, width = 2 * head_size;
  const KVFormat kv_format = variant.kv_format;
  unsigned seed = 0;  // no call may draw in two of its arguments, since their order differs between machines
  const auto random = [&](size_t count, float scale) { return noise(count, scale, ++seed); };
  const auto packed = [&](int outputs, int inputs, float scale, Format kind) {
    const Floats weights = random(size_t(outputs) * inputs, scale);
    const Matrix result = cpu.allocate(outputs, inputs, kind);
    cpu.pack_rows({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, result, 0, outputs);
    return result;
  };
  const auto matrix = [&](int outputs, int inputs) { return packed(outputs, inputs, 0.1f, variant.format); };
  const auto projection = [&](int outputs, int inputs) {
    ExpertProjection result{{}, Floats(size_t{kExperts} * round_up(outputs, kPanel))};
    for (int expert = 0; expert < kExperts; ++expert) result.matrices.push_back(matrix(outputs, inputs));
    result.biases[1] = 0.5f;
    return result;
  };
  const int residual = program.buffer(width), normed = program.buffer(width), q = program.buffer(width);
  const int k = program.buffer(head_size), v = program.buffer(head_size), mixed = program.buffer(width);
  const int gate = program.buffer(kInner), up = program.buffer(kInner), scores = program.buffer(kExperts);
  const int narrow = program.buffer(kInner), steps = program.buffer(2), betas = program.buffer(2);
  const int angles = program.rope_table(random(head_size / 2, 0.3f), 1.1f);
  const int kv_layers[] = {cache.add_kv_layer({1, head_size, kInner / 2, true, 0, kv_format}),
                           cache.add_kv_layer({1, head_size, head_size, false, 40, kv_format, kv_format})};
  program.embed(residual, matrix(kVocabulary, width));
  for (int layer = 0; layer < 2; ++layer) {
    const bool is_first = layer == 0;
    program.rms_norm(normed, residual, random(width, 1), width, 1e-5f);
    program.linear({{steps, matrix(2, width)}, {betas, matrix(2, width)}}, normed, false);
    const Floats taps = random(width * 4, 0.5f);
    program.convolve(q, normed, taps, random(width, 0.1f), is_first);
    program.scan(mixed, q, steps, is_first ? std::optional(betas) : std::nullopt,
                 {7, head_size, 0, 9, 0, {1, 0}, {-0.1f, -2}, {0, -1}, {1, 0.5f}, 0, 0.5f});
    program.gate_heads(mixed, betas);
    program.add(residual, mixed, 0.1f);

    program.linear({{q, matrix(width, width)}, {k, matrix(head_size, width)}, {v, matrix(head_size, width)}},
                   normed, false);
    program.add_bias(v, random(head_size, 0.1f));
    program.rms_norm(q, q, random(width, 1), head_size, 1e-5f);
    program.rope(k, angles, head_size);
    program.store_kv(kv_layers[layer], k, is_first ? k : v);
    if (!is_first) program.keep_wanted({residual, q, normed});
    program.rope(q, angles, head_size);
    program.scale_by_position(q, 0.1f, 50);
    program.attend(is_first ? narrow : mixed, q, kv_layers[layer], 0.2f, is_first ? Floats{} : Floats{1, -1});
    if (is_first)
      program.head_linear(mixed, narrow, {matrix(head_size, kInner / 2), matrix(head_size, kInner / 2)});
    program.linear({{residual, matrix(width, width)}}, mixed, true);

    const FoldedNorm norm{random(width, 1), 1e-5f};
    program.linear({{gate, matrix(kInner, width)}}, residual, false, norm);
    program.concatenate(up, {{normed, 3, 4}, {q, 14, 6}}, 2);
    const Matrix down = matrix(3, width);
    program.lora(up, normed, down, matrix(kInner, 3), 1);
    program.activate(gate, gate, up, {is_first ? ActivationKind::kGelu : ActivationKind::kSilu});
    program.linear({{residual, matrix(width, kInner)}}, gate, true);

    program.linear({{scores, packed(kExperts, width, 1, Format::kF32)}}, normed, false);  // never quantized
    const Router router{2, is_first,        true, Floats(kExperts, 0.5f), random(kExperts, 0.1f),
                        2, is_first ? 1 : 2};
    const Activation activation{is_first ? ActivationKind::kReluSquared : ActivationKind::kClampedSwiglu,
                                1.7f, 1};
    program.moe(mixed, normed, scores,
                {router, is_first ? ExpertProjection{} : projection(kInner, width), projection(kInner, width),
                 projection(width, kInner), activation},
                false);
    program.add(residual, mixed, 1);
    program.scale(normed, 0.1f);
    program.add(residual, normed, 1);
  }
  return residual;
}

// Two sequences. With `shares_pages` the second starts from the first one's pages and state, they run in the
// same steps, and each step ends in drafts that turn out wrong. Otherwise each runs alone.
Floats run_model(const Loops& loops, const Variant& variant, int threads, int chunk, bool shares_pages) {
  ThreadPool pool(2);
  pool.resize(threads);
  Cpu cpu(pool, loops);
  Cache cache;
  Program program(cpu, cache);
  const int result_buffer = build_model(cpu, cache, program, variant), width = program.width(result_buffer);
  cache.reserve(PageKind::kFull, 2 * kPagesEach);
  cache.reserve(PageKind::kWindow, 2 * kPagesEach);
  cache.reserve(PageKind::kState, 2);
  std::vector<int32_t> pages[2];
  for (int page = 2 * kPagesEach - 1; page >= 0; --page) pages[page % 2].push_back(page);
  Floats results[2];
  int bases[2] = {};
  // Computes positions [begin, end) of some of the sequences, together.
  const auto feed = [&](std::vector<int> sequences, int begin, int end) {
    const int drafts = shares_pages ? 2 : 0;
    for (int start = begin; start < end; start += chunk) {
      const int count = std::min(chunk, end - start), stop = start + count;
      std::vector<Span> spans;
      for (int sequence : sequences) {
        std::vector<int32_t> tokens;
        for (int i = start; i < stop; ++i)
          tokens.push_back((i * i + (i < kCommon ? 0 : sequence)) % kVocabulary);
        tokens.resize(count + drafts);
        StateSpan state{sequence, bases[sequence], stop == end ? stop : std::max(begin, stop - 3), {}};
        if (shares_pages && stop == kCommon) state.saves.emplace_back(kCommon, 1);
        bases[sequence] = state.next_base;
        spans.push_back({tokens, start, pages[sequence], count + drafts, 1, pages[sequence], state});
      }
      const Rows rows = program.run(spans, result_buffer);
      for (int index = 0; index < static_cast<int>(spans.size()); ++index) {
        Floats& result = results[sequences[index]];
        for (int row = index * (count + drafts); row < index * (count + drafts) + count; ++row)
          result.insert(result.end(), rows[row], rows[row] + width);
      }
    }
  };
  if (shares_pages) {
    feed({0}, 0, kCommon);
    constexpr int kFullPages = kCommon / kPageTokens;
    std::copy_n(pages[0].begin(), kFullPages, pages[1].begin());
    for (PageKind kind : {PageKind::kFull, PageKind::kWindow}) {
      cache.discard_page(kind, pages[1][kFullPages + 1]);
      cache.copy_page(kind, pages[0][kFullPages], pages[1][kFullPages]);
    }
    bases[1] = kCommon;
    feed({1, 0}, kCommon, kTokens);
  } else {
    feed({0}, 0, kTokens);
    feed({1}, 0, kTokens);
  }
  results[0].insert(results[0].end(), results[1].end() - (kTokens - kCommon) * width, results[1].end());
  return results[0];
}

// A layer of an encoder, over two inputs. `advance` takes one slice at a time.
Floats run_encoder(const Loops& loops, int threads, bool high_precision) {
  constexpr int kHead = 20, kWidth = 2 * kHead, kLengths[] = {kTokens + 30, 3};
  ThreadPool pool(2);
  pool.resize(threads);
  Cpu cpu(pool, loops);
  Cache cache;
  Program program(cpu, cache);
  const auto matrix = [&](unsigned seed) {
    const Floats weights = noise(kWidth * kWidth, 0.1f, seed);
    const Matrix result = cpu.allocate(kWidth, kWidth, Format::kQ8_H);
    cpu.pack_rows({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, result, 0, kWidth);
    return result;
  };
  const int x = program.buffer(kWidth), q = program.buffer(kWidth), k = program.buffer(kWidth);
  const int mixed = program.buffer(kWidth);
  const int layer = cache.add_kv_layer({.kv_heads = 2,
                                        .key_size = kHead,
                                        .value_size = kHead,
                                        .is_latent = false,
                                        .window = 0,
                                        .is_bidirectional = true});
  program.given_rows(x);
  program.layer_norm(x, x, noise(kWidth, 1, 1), noise(kWidth, 0.1f, 2), 1e-6f);
  program.linear({{q, matrix(3)}, {k, matrix(4)}}, x, false);
  program.clamp(k, k, -0.5f, 0.7f);
  program.rope(k, program.rope_table(noise(4, 0.3f, 5), 1, {0, 1, 2, 1}), kHead);
  program.store_kv(layer, k, x);
  program.attend(mixed, q, layer, 0.5f, {}, noise(2 * (2 * kLengths[0] + 1), 1, 6));
  program.activate(mixed, mixed, {}, {ActivationKind::kGeluErf});
  program.linear({{x, matrix(7)}}, mixed, true);
  program.activate(x, x, {}, {ActivationKind::kTanh});
  program.keep_wanted({x});
  cache.reserve(PageKind::kFull, 2 * kPagesEach);

  std::vector<Span> spans;
  int next_page = 0, count = 0;
  for (int length : kLengths) {
    Span& span = spans.emplace_back(Span{std::vector<int32_t>(length), 0, {}, length});
    for (int page = 0; page < ceil_div(length, kPageTokens); ++page) span.pages.push_back(next_page++);
    for (int row = 0; row < length; ++row) span.rope_positions.push_back({1, row / 7, row % 7});
    span.blocks = {{0, length}};
    count += length;
  }
  program.begin(spans, noise(count * round_up(kWidth, kPanel), 1, 8), high_precision);
  while (!program.advance(0)) continue;
  Floats results;
  for (int row = 0; row < count; ++row)
    results.insert(results.end(), program.rows(x)[row], program.rows(x)[row] + kWidth);
  program.shrink();
  return results;
}

// With two bits of each byte clear, any data has finite scales.
Floats run_stored(const Loops& loops, Format format) {
  constexpr int kOutputs = 40, kInputs = 768, kRows = 29;
  std::mt19937 random(1);
  std::vector<uint8_t> data(kOutputs * stored_row_bytes(format, kInputs)), grid(grid_bytes(format));
  for (uint8_t& byte : data) byte = static_cast<uint8_t>(random() & 0xbb);
  for (uint8_t& rank : grid) rank = static_cast<uint8_t>(random() % 3);
  if (format == Format::kNVFP4) {  // its factor has few bits
    for (size_t at = offsetof(Block, factors); at < data.size(); at += sizeof(Block)) data[at] = 0;
  }
  ThreadPool pool(2);
  Cpu cpu(pool, loops);
  const Matrix matrix = cpu.allocate(kOutputs, kInputs, format);
  const Source source{format, data.data(), grid.data()};
  cpu.pack_rows(source, matrix, 0, kOutputs);
  Floats in = noise(kRows * kInputs, 1, 2), out(kRows * 64 + kOutputs * kInputs);
  cpu.multiply({in.data(), kInputs}, kRows, matrix.packed, {out.data(), 64}, {.high_precision = true});
  cpu.dequantize(source, kOutputs, kInputs, out.data() + kRows * 64);
  return out;
}

// The last run of blocks ends early, inside a block.
Floats run_quantizer(const Loops& loops, Format format) {
  constexpr int kOutputs = 20, kInputs = 300;
  const Floats weights = noise(kOutputs * kInputs, 0.1f, 3);
  ThreadPool pool(1);
  Cpu cpu(pool, loops);
  const Matrix matrix = cpu.allocate(kOutputs, kInputs, format);
  cpu.pack_rows({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, matrix, 0, kOutputs);
  Floats out(kOutputs * round_up(kInputs, kBlock));
  loops.unpack_rows(matrix.packed, 0, kOutputs, out.data());
  return out;
}

// The decoders are the same on every instruction set. Each array has just the size needed, for the
// sanitizers.
Floats run_decoders(const Loops&) {
  constexpr int kRows = 37, kCodes = 141, kSide = 128;
  std::mt19937 random(4);
  const auto words = [&](size_t count) {
    std::vector<uint32_t> result(count);
    for (uint32_t& word : result) word = static_cast<uint32_t>(random());
    return result;
  };
  const Floats values = noise(65536, 1, 5), scales = noise(2 * kSide, 1, 6);
  std::vector<int32_t> places, groups;
  for (int k = 0; k < kCodes; ++k) places.push_back(k * 5 % kCodes), groups.push_back(k % 3);
  ThreadPool pool(2);
  Floats results;
  for (int bits = 1; bits <= 8; ++bits) {
    const int width = ceil_div(kCodes * bits, 32);
    std::vector<uint8_t> codes(kRows * kCodes);
    unpack_codes(pool, {words(kRows * width).data(), kRows, width, 1, kRows}, bits, places,
                 {codes.data(), kRows, kCodes, kCodes, 1});
    Floats scaled(kRows * kCodes), decoded(kSide * kSide);
    const View<const float> factors{scales.data(), kRows, 3, 3, 1};
    scale_codes(pool, {codes.data(), kRows, kCodes, kCodes, 1},
                {{values.data(), 256}, groups, factors, factors}, {scaled.data(), kRows, kCodes, kCodes, 1});
    const int ring_words = 8 * bits + bits % 2 * 4;
    decode_trellis(pool, {words(64 * ring_words), values, {scales.data(), kSide}, {&scales[kSide], kSide}},
                   decoded.data());
    for (const Floats& part : {scaled, decoded}) results.insert(results.end(), part.begin(), part.end());
  }
  return results;
}

// What each pass over a row of logits gives, one after another.
Floats run_logits(const Loops& loops) {
  constexpr int kCount = 1003;
  Floats logits = noise(kCount, 5, 7), results(kCount);
  const std::vector<uint32_t> mask(32, 0x9c0fffff);
  loops.apply_mask(logits.data(), kCount, mask.data());
  const float highest = loops.highest(logits.data(), kCount);
  const double total = loops.exp_sum(logits.data(), kCount, highest, results.data());
  const std::vector<int64_t> likeliest = top_mass(logits, results, total / 2), best = top_k(loops, logits, 9);
  for (const auto& tokens : {likeliest, best}) results.insert(results.end(), tokens.begin(), tokens.end());
  for (uint64_t key = 0; key < 20; ++key) {
    Floats row = logits;
    const Drawn drawn = sample(loops, row, {{}, {}, 1.7, 0, key % 2 ? 0.9 : 1, 0, key * 0x9e3779b97f4a7c15});
    results.insert(results.end(), {static_cast<float>(drawn.index), drawn.lead});
  }
  results.insert(results.end(), {highest, static_cast<float>(logarithm(total))});
  return results;
}

class Checks {
 public:
  // The portable loops' results are what `compute` has to give on every instruction set.
  template <class Compute>
  void same_everywhere(const std::string& what, const Floats& expected, const Compute& compute) {
    uint64_t hash = 0;
    for (float value : expected) hash = (hash ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3;
    std::printf("hash %016llx of %s\n", static_cast<unsigned long long>(hash), what.c_str());
    expect(what + " is finite",
           std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }));
    for (const Loops* loops : usable_loops())
      expect(what + " on " + loops->name, compute(*loops) == expected);
  }

  void expect(const std::string& what, bool holds) {
    std::printf("%s %s\n", holds ? "ok  " : "FAIL", what.c_str());
    failures_ += !holds;
  }

  int failures() const { return failures_; }

 private:
  int failures_ = 0;
};

int run() {
  Checks checks;
  const std::string best = loops_for({true, true, true, true, true, true}).front()->name;
  checks.expect("the fastest loops are the default",
                (best == "avx512-vnni" || best == "neon-i8mm") && loops_for({}).front() == &kPortableLoops);
  for (const Variant& variant :
       {Variant{Format::kF32, KVFormat::kInt16, 20}, Variant{Format::kQ8_0, KVFormat::kInt8, 32},
        Variant{Format::kQ4_0, KVFormat::kInt8, 20}}) {
    const std::string model = "a model in format " + std::to_string(int(variant.format));
    const int chunk = variant.format == Format::kQ4_0 ? 1 : 7;
    const Floats expected = run_model(kPortableLoops, variant, 1, kTokens, false);
    checks.same_everywhere(model, expected, [&](const Loops& loops) {
      return &loops == &kPortableLoops ? expected : run_model(loops, variant, 1, kTokens, false);
    });
    checks.same_everywhere(model + ", in chunks,", expected,
                           [&](const Loops& loops) { return run_model(loops, variant, 3, chunk, true); });
  }
  for (bool is_precise : {false, true}) {
    checks.same_everywhere(is_precise ? "a precise encoder" : "an encoder",
                           run_encoder(kPortableLoops, 1, is_precise),
                           [&](const Loops& loops) { return run_encoder(loops, 3, is_precise); });
  }
#define TL_LISTED(name) Format::k##name,
  for (Format format : {TL_QUANTIZED_FORMATS(TL_LISTED)}) {
    const auto compute = [&](const Loops& loops) { return run_stored(loops, format); };
    checks.same_everywhere("stored format " + std::to_string(int(format)), compute(kPortableLoops), compute);
  }
  for (Format format : {Format::kF16, Format::kQ6_K, Format::kQ5_K, Format::kQ4_K}) {
    const auto compute = [&](const Loops& loops) { return run_quantizer(loops, format); };
    checks.same_everywhere("floats in format " + std::to_string(int(format)), compute(kPortableLoops),
                           compute);
  }
  checks.same_everywhere("decoded weights", run_decoders(kPortableLoops), run_decoders);
  checks.same_everywhere("a row of logits", run_logits(kPortableLoops), run_logits);
  return checks.failures();
}

}  // namespace
}  // namespace tokenloom

int main() { return tokenloom::run() != 0; }
