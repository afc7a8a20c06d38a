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

// Two layers that use every operation, over two sequences. With `shares_pages` the second reads the first
// one's pages for their common tokens, and they run in one step; otherwise each runs alone.
Floats run_model(const Loops& loops, Format format, int threads, int chunk, bool shares_pages) {
  ThreadPool pool(2);
  pool.resize(threads);
  Cpu cpu(pool, loops);
  KVCache cache({2, 1, kHeadSize}, 2 * kPagesEach);
  Program program(cpu, cache);
  unsigned seed = 0;
  const auto matrix = [&](int outputs, int inputs) {
    const Floats weights = noise(size_t(outputs) * inputs, 0.1f, ++seed);
    return cpu.pack({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, outputs, inputs,
                    format);
  };
  const int residual = program.buffer(kWidth), normed = program.buffer(kWidth), q = program.buffer(kWidth);
  const int k = program.buffer(kHeadSize), v = program.buffer(kHeadSize), attended = program.buffer(kWidth);
  const int gate = program.buffer(kInner), up = program.buffer(kInner), scores = program.buffer(kExperts);
  const int angles = program.rope_table(noise(kHeadSize / 2, 0.3f, 99), 1.1f);
  program.embed(residual, matrix(kVocabulary, kWidth));
  for (int layer = 0; layer < 2; ++layer) {
    program.rms_norm(normed, residual, noise(kWidth, 1, ++seed), 1e-5f);
    program.linear(
        {{q, matrix(kWidth, kWidth)}, {k, matrix(kHeadSize, kWidth)}, {v, matrix(kHeadSize, kWidth)}}, normed,
        false);
    program.add_bias(v, noise(kHeadSize, 0.1f, ++seed));
    program.rms_norm(q, q, noise(kHeadSize, 1, ++seed), 1e-5f);
    program.rope(q, angles);
    program.rope(k, angles);
    program.attend(attended, q, k, v, layer, 0.2f, layer * 40);
    if (layer == 1) program.keep_wanted({residual, attended, normed});
    program.linear({{residual, matrix(kWidth, kWidth)}}, attended, true);
    program.linear({{gate, matrix(kInner, kWidth)}, {up, matrix(kInner, kWidth)}}, normed, false);
    program.glu(gate, gate, up, layer == 0);
    program.lora(up, normed, matrix(3, kWidth), matrix(kInner, 3), 1);
    program.linear({{residual, matrix(kWidth, kInner)}}, gate, true);
    const auto expert = [&] {
      return Expert{matrix(kInner, kWidth), matrix(kInner, kWidth), matrix(kWidth, kInner)};
    };
    // Routers are never quantized.
    const Floats weights = noise(kExperts * kWidth, 1, ++seed);
    const Matrix router = cpu.pack({Format::kF32, reinterpret_cast<const uint8_t*>(weights.data())}, kExperts,
                                   kWidth, Format::kF32);
    program.linear({{scores, router}}, normed, false);
    program.moe(attended, normed, scores, {{expert(), expert(), expert(), expert()}, 2, true}, false);
    program.add(residual, attended);
    program.scale(normed, 0.1f);
    program.add(residual, normed);
  }
  std::vector<int32_t> pages[2];
  for (int page = 2 * kPagesEach - 1; page >= 0; --page) pages[page % 2].push_back(page);
  Floats results[2];
  // Computes positions [begin, end) of some of the sequences, together.
  const auto feed = [&](std::vector<int> sequences, int begin, int end) {
    for (int start = begin; start < end; start += chunk) {
      const int count = std::min(chunk, end - start);
      std::vector<Span> spans;
      for (int sequence : sequences) {
        std::vector<int32_t> tokens;
        for (int i = start; i < start + count; ++i)
          tokens.push_back((i * i + (i < kCommon ? 0 : sequence)) % kVocabulary);
        spans.push_back({tokens, start, pages[sequence], count, 1});
      }
      const Rows rows = program.run(spans, residual);
      for (int row = 0; row < count * static_cast<int>(spans.size()); ++row) {
        Floats& result = results[sequences[row / count]];
        result.insert(result.end(), rows[row], rows[row] + kWidth);
      }
    }
  };
  if (shares_pages) {
    feed({0}, 0, kCommon);
    constexpr int kFullPages = kCommon / kPageTokens;
    cache.discard_page(pages[1][kFullPages + 1]);
    std::copy_n(pages[0].begin(), kFullPages, pages[1].begin());
    cache.copy_page(pages[0][kFullPages], pages[1][kFullPages]);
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
  const Matrix matrix = cpu.pack({format, data.data()}, kOutputs, kInputs, format);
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
  for (Format format : {Format::kQ5_0, Format::kQ4_K, Format::kQ5_K, Format::kQ6_K}) {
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
