// The Python module. src/tokenloom/_kernels.pyi declares the same names.
#include "../dispatch.h"
#include "../portable_math.h"
#include "../program.h"
#include "../sampling.h"
#include "../select.h"
#include "arrays.h"

namespace tokenloom {
namespace {

using Tokens = Array<const int64_t>;
using SamplingTuple = std::tuple<double, int, double, double, uint64_t, Tokens, Values>;
using Ids = std::vector<int32_t>;
using Floats = std::vector<float>;
using StateTuple = std::tuple<int, int, int, std::vector<std::pair<int, int>>>;
using FloatRows = Array<const float, 2>;
using SpanTuple =
    std::tuple<Ids, int, Ids, int, int, Ids, std::optional<StateTuple>, std::vector<RopePosition>,
               std::vector<std::pair<int, int>>, std::vector<std::pair<int, FloatRows>>>;

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  values.reserve(1);  // an empty array still needs an address
  auto* owned = new std::vector<T>(std::move(values));
  return {owned->data(), shape,
          nb::capsule(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); })};
}

auto to_numpy(std::vector<int64_t> indices) {
  const size_t count = indices.size();
  return to_numpy(std::move(indices), {count});
}

Sampling sampling_of(const SamplingTuple& tuple, int vocab_size) {
  const auto& [temperature, top_k, top_p, min_p, key, biased, biases] = tuple;
  const std::span<const int64_t> tokens(biased.data(), biased.size());
  require(tokens.size() == biases.size(), "each token needs a bias");
  require(std::ranges::all_of(tokens, [&](int64_t token) { return 0 <= token && token < vocab_size; }),
          "a biased token is outside the vocabulary");
  require(top_p >= 0 && min_p <= 1, "top_p or min_p would leave nothing");
  return {tokens, span_of(biases), temperature, top_k, top_p, min_p, key};
}

auto sample_rows(Cpu& cpu, Array<float, 2> rows, int vocab_size, const std::vector<SamplingTuple>& tuples) {
  require(rows.shape(0) == tuples.size() && 0 < vocab_size && vocab_size <= length(rows.shape(1)),
          "the rows do not fit the settings");
  std::vector<Sampling> settings;
  for (const SamplingTuple& tuple : tuples) settings.push_back(sampling_of(tuple, vocab_size));
  std::vector<std::pair<int64_t, float>> results(settings.size());
  std::optional<nb::gil_scoped_release> released;
  if (settings.size() > 1) released.emplace();  // a single row takes less time than getting the GIL back can
  cpu.pool.each(length(settings.size()), [&](int row) {
    const Drawn drawn = sample(cpu.loops, {&rows(row, 0), size_t(vocab_size)}, settings[row]);
    results[row] = {drawn.index, drawn.lead};
  });
  cpu.pool.rest();
  return results;
}

// The spans point into the tuples' images.
std::vector<Span> spans_of(std::vector<SpanTuple>& tuples) {
  std::vector<Span> spans;
  for (auto& [tokens, start, pages, wanted, lora_id, window_pages, state, rope_positions, blocks, images] :
       tuples) {
    Span& span = spans.emplace_back(
        Span{std::move(tokens), start, std::move(pages), wanted, lora_id, std::move(window_pages)});
    if (state) {
      auto& [page, base, next_base, saves] = *state;
      span.state = {page, base, next_base, std::move(saves)};
    }
    span.rope_positions = std::move(rope_positions);
    span.blocks = std::move(blocks);
    for (const auto& [first, values] : images) span.images.push_back({first, span_of(values)});
  }
  return spans;
}

// The wanted rows of the step that has just ended, padded to whole blocks.
auto result_of(const Program& program, Program::BufferId result) {
  const size_t width = round_up(program.width(result), kBlock), count = program.count();
  const Rows rows = program.rows(result);
  std::vector<float> copy;
  copy.reserve(count * width);
  for (int row = 0; row < length(count); ++row) copy.insert(copy.end(), rows[row], rows[row] + width);
  return to_numpy(std::move(copy), {count, width});
}

auto run(Program& program, std::vector<SpanTuple> tuples, Program::BufferId result,
         std::optional<FloatRows> given) {
  const std::vector<Span> spans = spans_of(tuples);
  {
    nb::gil_scoped_release released;
    program.run(spans, result, given ? span_of(*given) : std::span<const float>());
  }
  return result_of(program, result);
}

void begin(Program& program, std::vector<SpanTuple> tuples, std::optional<FloatRows> given,
           bool high_precision) {
  std::vector<Span> spans = spans_of(tuples);
  nb::gil_scoped_release released;
  program.begin(std::move(spans), given ? span_of(*given) : std::span<const float>(), high_precision);
}

auto read_page(const Cache& cache, PageKind kind, int page) {
  const std::span<const uint8_t> bytes = cache.read_page(kind, page);
  auto* copy = new uint8_t[bytes.size()];
  const nb::capsule owner(copy, [](void* p) noexcept { delete[] static_cast<uint8_t*>(p); });
  std::ranges::copy(bytes, copy);
  return nb::ndarray<nb::numpy, uint8_t>(copy, {bytes.size()}, owner);
}

auto take_timers(Program& program) {
  std::vector<std::tuple<std::string, double, int64_t, int64_t, double, double>> timers;
  for (const auto& [name, timer] : program.take_timers()) {
    const LoopCounts& loops = timer.in_loops;
    timers.emplace_back(name, timer.seconds, loops.loops, loops.tasks, loops.seconds, loops.waiting_seconds);
  }
  return timers;
}

// Gives Python a constructor that takes a struct's fields in order.
template <class T, class... Fields>
void bind_struct(nb::module_& m, const char* name) {
  nb::class_<T>(m, name).def("__init__",
                             [](T* self, Fields... fields) { new (self) T{std::move(fields)...}; });
}

void bind_cache(nb::module_& m) {
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_TAPS") = kMaxTaps;
  m.attr("MAX_ROLLBACK") = kMaxRollback;
  nb::enum_<PageKind>(m, "PageKind")
      .value("FULL", PageKind::kFull)
      .value("WINDOW", PageKind::kWindow)
      .value("STATE", PageKind::kState);
  nb::enum_<KVFormat>(m, "KVFormat").value("INT16", KVFormat::kInt16).value("INT8", KVFormat::kInt8);
  bind_struct<KVLayer, int, int, int, bool, int, KVFormat, KVFormat, int, bool>(m, "KVLayer");
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<>())
      .def("add_kv_layer", &Cache::add_kv_layer)
      .def("page_bytes", &Cache::page_bytes)
      .def("reserve", &Cache::reserve)
      .def("copy_page", &Cache::copy_page)
      .def("read_page", read_page)
      .def("write_page",
           [](Cache& cache, PageKind kind, int page, Array<const uint8_t> data) {
             return cache.write_page(kind, page, {data.data(), data.size()});
           })
      .def("discard_page", &Cache::discard_page);
}

void bind_program(nb::module_& m) {
  nb::enum_<ActivationKind>(m, "ActivationKind")
      .value("IDENTITY", ActivationKind::kIdentity)
      .value("SILU", ActivationKind::kSilu)
      .value("GELU", ActivationKind::kGelu)
      .value("SIGMOID", ActivationKind::kSigmoid)
      .value("RELU_SQUARED", ActivationKind::kReluSquared)
      .value("CLAMPED_SWIGLU", ActivationKind::kClampedSwiglu)
      .value("GELU_ERF", ActivationKind::kGeluErf)
      .value("TANH", ActivationKind::kTanh);
  bind_struct<Activation, ActivationKind, float, float>(m, "Activation");
  bind_struct<FoldedNorm, Floats, float>(m, "FoldedNorm");
  bind_struct<Program::Piece, int, int, int>(m, "Piece");
  bind_struct<Router, int, bool, bool, Floats, Floats, int, int>(m, "Router");
  bind_struct<ExpertProjection, std::vector<Matrix>, Floats>(m, "ExpertProjection");
  bind_struct<MoE, Router, ExpertProjection, ExpertProjection, ExpertProjection, Activation>(m, "MoE");
  bind_struct<ScanLayer, int, int, int, int, int, std::vector<int>, Floats, Floats, Floats, float, float>(
      m, "ScanLayer");
  nb::class_<Program>(m, "Program")
      .def(nb::init<Cpu&, Cache&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("buffer", &Program::buffer)
      .def("rope_table", &Program::rope_table)
      .def("embed", &Program::embed)
      .def("given_rows", &Program::given_rows)
      .def("image_rows", &Program::image_rows)
      .def("rms_norm", &Program::rms_norm)
      .def("layer_norm", &Program::layer_norm)
      .def("clamp", &Program::clamp)
      .def("linear", &Program::linear, "targets"_a, "source"_a, "accumulate"_a, "norm"_a = nb::none())
      .def("head_linear", &Program::head_linear)
      .def("add_bias", &Program::add_bias)
      .def("activate", &Program::activate, "out"_a, "source"_a, "times"_a.none(), "activation"_a)
      .def("gate_heads", &Program::gate_heads)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("concatenate", &Program::concatenate)
      .def("gather", &Program::gather)
      .def("moe", &Program::moe, "target"_a, "source"_a, "scores"_a, "layer"_a, "accumulate"_a,
           "norm"_a = nb::none())
      .def("lora", &Program::lora)
      .def("rope", &Program::rope)
      .def("scale_by_position", &Program::scale_by_position)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend)
      .def("convolve", &Program::convolve)
      .def("scan", &Program::scan, "out"_a, "source"_a, "steps"_a, "betas"_a.none(), "layer"_a)
      .def("keep_wanted", &Program::keep_wanted)
      .def("run", run, "spans"_a, "result"_a, "given"_a = nb::none())
      .def("begin", begin, "spans"_a, "given"_a.none(), "high_precision"_a)
      .def("advance", &Program::advance, nb::call_guard<nb::gil_scoped_release>())
      .def("result", result_of)
      .def("shrink", &Program::shrink)
      .def("take_timers", take_timers);
}

// These take microseconds, so they keep the GIL: getting it back could take far longer.
void bind_sampling(nb::module_& m, nb::class_<Cpu>& cpu) {
  cpu.def("sample", sample_rows, "rows"_a.noconvert(), "vocab_size"_a, "settings"_a);
  nb::class_<Loops>(m, "LogitKernels")
      .def_static("on", &loops_called, nb::rv_policy::reference)
      .def("highest", [](const Loops& loops,
                         Values values) { return loops.highest(values.data(), length(values.size())); })
      .def(
          "exp_sum",
          [](const Loops& loops, Values values, float shift, std::optional<Array<float>> out) {
            require(!out || out->size() == values.size(), "the output does not fit the values");
            return loops.exp_sum(values.data(), length(values.size()), shift, out ? out->data() : nullptr);
          },
          "values"_a, "shift"_a, "out"_a.noconvert() = nb::none())
      .def(
          "apply_mask",
          [](const Loops& loops, Array<float> values, Mask mask) {
            require(mask.size() * 32 >= values.size(), "the mask is too short");
            loops.apply_mask(values.data(), length(values.size()), mask.data());
          },
          "values"_a.noconvert(), "mask"_a)
      .def("top_p", [](const Loops& loops, Values logits,
                       double share) { return to_numpy(top_p(loops, span_of(logits), share)); })
      .def(
          "draw",
          [](const Loops& loops, Values weights, std::optional<Tokens> tokens, uint64_t key) {
            require(!tokens || tokens->size() == weights.size(), "each weight needs a token");
            const auto ids = tokens ? std::span(tokens->data(), tokens->size()) : std::span<const int64_t>();
            const Drawn drawn = draw(loops, span_of(weights), ids, key);
            require(drawn.index >= 0, "there is nothing to draw from");
            return drawn.index;
          },
          "weights"_a, "tokens"_a.none(), "key"_a)
      .def(
          "sample",
          [](const Loops& loops, Array<float> logits, const SamplingTuple& settings) {
            const Drawn drawn =
                sample(loops, {logits.data(), logits.size()}, sampling_of(settings, length(logits.size())));
            return std::pair(drawn.index, drawn.lead);
          },
          "logits"_a.noconvert(), "settings"_a)
      .def("top_k", [](const Loops& loops, Values values, int k) {
        return to_numpy(top_k(loops, span_of(values), k));
      });
  m.def("logarithm", logarithm);
  m.def("top_mass", [](Values keys, Values weights, double mass) {
    require(keys.size() == weights.size(), "each key needs a weight");
    return to_numpy(top_mass(span_of(keys), span_of(weights), mass));
  });
  m.attr("GREEDY_BELOW") = kGreedyBelow;
}

}  // namespace
}  // namespace tokenloom

NB_MODULE(_kernels, m) {
  nanobind::set_leak_warnings(false);  // a model may still be in use by a daemon thread when Python exits
  auto cpu = tokenloom::bind_matrices(m);
  tokenloom::bind_decoders(m);
  tokenloom::bind_cache(m);
  tokenloom::bind_program(m);
  tokenloom::bind_sampling(m, cpu);
}
