// Tests the kernels without Python, so that they can run under an emulator or a sanitizer. Each instruction
// set has to agree with the portable one, and with itself to the bit under any chunking and thread count.
#include <cmath>
#include <cstdio>
#include <random>

#include "dispatch.h"
#include "gguf.h"
#include "program.h"
#include "select.h"

namespace tokenloom {
namespace {

using Floats = std::vector<float>;

constexpr int kWidth = 40, kInner = 20, kHeadSize = 20, kVocabulary = 50, kTokens = 264;
constexpr int kExperts = 4, kPagesEach = ceil_div(kTokens, kPageTokens);
// A second sequence has the same tokens up to here, which is inside a page.
constexpr int kCommon = 7 * kPageTokens + 5;

Floats noise(size_t count, float scale, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, scale);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Layers that use every operation, and every kind of cache. Returns the buffer of the result.
int build_model(Cpu& cpu, Cache& cache, Program& program, Format format) {
  unsigned seed = 0;
  const auto random = [&](size_t count, float scale) { return noise(count, scale, ++seed); };
  const auto packed = [&](int outputs, int inputs, float scale, Format kind) {
    const Floats weights = random(size_t(outputs) * inputs, scale);
    const Matrix result = cpu.allocate(outputs, inputs, kind);
    cpu.pack_rows({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, result, 0, outputs);
    return result;
  };
  const auto matrix = [&](int outputs, int inputs) { return packed(outputs, inputs, 0.1f, format); };
  const auto projection = [&](int outputs, int inputs) {
    ExpertProjection result{{}, Floats(size_t{kExperts} * round_up(outputs, kPanel))};
    for (int expert = 0; expert < kExperts; ++expert) result.matrices.push_back(matrix(outputs, inputs));
    result.biases[1] = 0.5f;
    return result;
  };
  const int residual = program.buffer(kWidth), normed = program.buffer(kWidth), q = program.buffer(kWidth);
  const int k = program.buffer(kHeadSize), v = program.buffer(kHeadSize), mixed = program.buffer(kWidth);
  const int gate = program.buffer(kInner), up = program.buffer(kInner), scores = program.buffer(kExperts);
  const int narrow = program.buffer(kInner), steps = program.buffer(2), betas = program.buffer(2);
  const int angles = program.rope_table(random(kHeadSize / 2, 0.3f), 1.1f);
  const int kv_layers[] = {cache.add_kv_layer({1, kHeadSize, kInner / 2, true, 0}),
                           cache.add_kv_layer({1, kHeadSize, kHeadSize, false, 40})};
  program.embed(residual, matrix(kVocabulary, kWidth));
  for (int layer = 0; layer < 2; ++layer) {
    const bool is_first = layer == 0;
    program.rms_norm(normed, residual, random(kWidth, 1), kWidth, 1e-5f);
    program.linear({{steps, matrix(2, kWidth)}, {betas, matrix(2, kWidth)}}, normed, false);
    program.convolve(q, normed, random(kWidth * 4, 0.5f), random(kWidth, 0.1f), is_first);
    program.scan(mixed, q, steps, is_first ? std::optional(betas) : std::nullopt,
                 {7, kHeadSize, 0, 9, 0, {1, 0}, {-0.1f, -2}, {0, -1}, {1, 0.5f}, 0, 0.5f});
    program.gate_heads(mixed, betas);
    program.add(residual, mixed, 0.1f);

    program.linear(
        {{q, matrix(kWidth, kWidth)}, {k, matrix(kHeadSize, kWidth)}, {v, matrix(kHeadSize, kWidth)}}, normed,
        false);
    program.add_bias(v, random(kHeadSize, 0.1f));
    program.rms_norm(q, q, random(kWidth, 1), kHeadSize, 1e-5f);
    program.rope(k, angles, kHeadSize);
    program.store_kv(kv_layers[layer], k, is_first ? k : v);
    if (!is_first) program.keep_wanted({residual, q, normed});
    program.rope(q, angles, kHeadSize);
    program.scale_by_position(q, 0.1f, 50);
    program.attend(is_first ? narrow : mixed, q, kv_layers[layer], 0.2f, is_first ? Floats{} : Floats{1, -1});
    if (is_first)
      program.head_linear(mixed, narrow, {matrix(kHeadSize, kInner / 2), matrix(kHeadSize, kInner / 2)});
    program.linear({{residual, matrix(kWidth, kWidth)}}, mixed, true);

    program.linear({{gate, matrix(kInner, kWidth)}}, normed, false);
    program.concatenate(up, {{normed, 3, 4}, {q, 14, 6}}, 2);
    program.lora(up, normed, matrix(3, kWidth), matrix(kInner, 3), 1);
    program.activate(gate, gate, up, {is_first ? ActivationKind::kGelu : ActivationKind::kSilu});
    program.linear({{residual, matrix(kWidth, kInner)}}, gate, true);

    program.linear({{scores, packed(kExperts, kWidth, 1, Format::kF32)}}, normed, false);  // never quantized
    const Router router{2, is_first,        true, Floats(kExperts, 0.5f), random(kExperts, 0.1f),
                        2, is_first ? 1 : 2};
    const Activation activation{is_first ? ActivationKind::kReluSquared : ActivationKind::kClampedSwiglu,
                                1.7f, 1};
    program.moe(mixed, normed, scores,
                {router, is_first ? ExpertProjection{} : projection(kInner, kWidth),
                 projection(kInner, kWidth), projection(kWidth, kInner), activation},
                false);
    program.add(residual, mixed, 1);
    program.scale(normed, 0.1f);
    program.add(residual, normed, 1);
  }
  return residual;
}

// Two sequences. With `shares_pages` the second starts from the first one's pages and state, they run in the
// same steps, and each step ends in drafts that turn out wrong. Otherwise each runs alone.
Floats run_model(const Loops& loops, Format format, int threads, int chunk, bool shares_pages) {
  ThreadPool pool(2);
  pool.resize(threads);
  Cpu cpu(pool, loops);
  Cache cache;
  Program program(cpu, cache);
  const int result_buffer = build_model(cpu, cache, program, format);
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
          result.insert(result.end(), rows[row], rows[row] + kWidth);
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
  results[0].insert(results[0].end(), results[1].end() - (kTokens - kCommon) * kWidth, results[1].end());
  return results[0];
}

// With two bits of each byte clear, any data has finite scales.
Floats run_stored(const Loops& loops, Format format) {
  constexpr int kOutputs = 40, kInputs = 512, kRows = 7;
  std::mt19937 random(1);
  std::vector<uint8_t> data(kOutputs * stored_row_bytes(format, kInputs));
  for (uint8_t& byte : data) byte = static_cast<uint8_t>(random() & 0xbb);
  ThreadPool pool(2);
  Cpu cpu(pool, loops);
  const Matrix matrix = cpu.allocate(kOutputs, kInputs, format);
  cpu.pack_rows({format, data.data()}, matrix, 0, kOutputs);
  Floats in = noise(kRows * kInputs, 1, 2), out(kRows * 64 + kInputs);
  const Target target{&matrix.packed, {out.data(), 64}};
  cpu.multiply({in.data(), kInputs}, kRows, {&target, 1}, {.high_precision = true});
  loops.unpack_row(matrix.packed, kOutputs - 1, out.data() + kRows * 64);
  return out;
}

double relative_error(const Floats& got, const Floats& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i)
    error += std::pow(got[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return std::sqrt(error / size);
}

bool logits_agree(const Loops& loops) {
  Floats ours = noise(1003, 5, 7), theirs = ours;
  const std::vector<uint32_t> mask(32, 0x9c0fffff);
  loops.apply_mask(ours.data(), 1003, mask.data());
  kPortableLoops.apply_mask(theirs.data(), 1003, mask.data());
  const float highest = loops.highest(ours.data(), 1003);
  Floats weights(1003);
  const double total = loops.exp_sum(ours.data(), 1003, highest, weights.data());
  return ours == theirs && highest == *std::max_element(ours.begin(), ours.end()) &&
         std::abs(total / kPortableLoops.exp_sum(ours.data(), 1003, highest, nullptr) - 1) < 1e-5 &&
         top_k(loops, ours, 9) == top_k(kPortableLoops, ours, 9) &&
         top_mass(ours, weights, 0) == top_k(loops, ours, 1) && weights[draw(weights, 0.5)] > 0;
}

bool the_fastest_loops_are_the_default() {
  const std::string best = loops_for({true, true, true, true}).front()->name;
  return (best == "avx512-vnni" || best == "neon") && loops_for({}).front() == &kPortableLoops;
}

int run() {
  int failures = 0;
  if (!the_fastest_loops_are_the_default()) {
    std::printf("FAIL the fastest loops are not the default\n");
    ++failures;
  }
  for (Format format : {Format::kF32, Format::kQ8_0, Format::kQ4_0}) {
    const Floats expected = run_model(kPortableLoops, format, 1, kTokens, false);
    for (const Loops* loops : usable_loops()) {
      const Floats whole = loops == &kPortableLoops ? expected : run_model(*loops, format, 1, kTokens, false);
      const double error = relative_error(whole, expected);
      const bool same = whole == run_model(*loops, format, 3, format == Format::kQ4_0 ? 1 : 7, true);
      const bool passed = same && error < (format == Format::kF32 ? 1e-3 : 0.04) && logits_agree(*loops);
      std::printf("%s %s, format %d: error %.5f\n", passed ? "ok  " : "FAIL", loops->name, int(format),
                  error);
      failures += !passed;
    }
  }
  for (Format format : {Format::kQ5_0, Format::kQ4_K, Format::kQ5_K, Format::kQ6_K, Format::kMXFP4}) {
    for (const Loops* loops : usable_loops()) {
      const double error = relative_error(run_stored(*loops, format), run_stored(kPortableLoops, format));
      std::printf("%s %s, format %d: error %.5f\n", error < 1e-3 ? "ok  " : "FAIL", loops->name, int(format),
                  error);
      failures += !(error < 1e-3);
    }
  }
  return failures;
}

}  // namespace
}  // namespace tokenloom

int main() { return tokenloom::run() != 0; }
