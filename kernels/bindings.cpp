// The Python module. src/tokenloom/_kernels.pyi declares the same names.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "gguf.h"
#include "program.h"
#include "select.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenloom {
namespace {

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Values = Array<const float>;
using Mask = Array<const uint32_t>;
using Ids = std::vector<int32_t>;
using Floats = std::vector<float>;
using StateTuple = std::tuple<int, int, int, std::vector<std::pair<int, int>>>;
using SpanTuple = std::tuple<Ids, int, Ids, int, int, Ids, std::optional<StateTuple>>;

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

std::span<const float> span_of(const Values& values) { return {values.data(), values.size()}; }
int length(size_t size) { return static_cast<int>(size); }

void pack_rows(Cpu& cpu, const Matrix& matrix, int first, Array<const uint8_t> data, Format stored) {
  const size_t row_bytes = stored_row_bytes(stored, matrix.packed.inputs);
  require(row_bytes > 0 && data.size() % row_bytes == 0, "the data does not fit the shape");
  nb::gil_scoped_release released;
  cpu.pack_rows({stored, data.data()}, matrix, first, length(data.size() / row_bytes));
}

void multiply(Cpu& cpu, const Matrix& matrix, Array<const float, 2> in, Array<float, 2> out,
              bool high_precision, std::optional<Mask> allowed, float soft_cap) {
  const int panels = panels_of(matrix.packed);
  require(length(in.shape(1)) == matrix.packed.blocks * kBlock, "inputs must be padded to whole blocks");
  require(out.shape(0) == in.shape(0) && length(out.shape(1)) == panels * kPanel,
          "outputs must fill whole panels");
  require(!allowed || length(allowed->size()) == panels, "the mask does not fit the outputs");
  const Target target{&matrix.packed, {out.data(), out.shape(1)}};
  nb::gil_scoped_release released;
  cpu.multiply({const_cast<float*>(in.data()), in.shape(1)}, length(in.shape(0)), {&target, 1},
               {.high_precision = high_precision,
                .allowed = allowed ? allowed->data() : nullptr,
                .soft_cap = soft_cap});
  cpu.pool.rest();
}

auto run(Program& program, std::vector<SpanTuple> tuples, Program::Buffer result) {
  std::vector<Span> spans;
  size_t count = 0;
  for (auto& [tokens, start, pages, wanted, lora_id, window_pages, state] : tuples) {
    spans.push_back({std::move(tokens), start, std::move(pages), wanted, lora_id, std::move(window_pages)});
    if (state) {
      auto& [page, base, next_base, saves] = *state;
      spans.back().state = {page, base, next_base, std::move(saves)};
    }
    count += wanted;
  }
  const size_t width = round_up(program.width(result), kBlock);
  std::vector<float> copy;
  {
    nb::gil_scoped_release released;
    const Rows rows = program.run(spans, result);
    for (int row = 0; row < length(count); ++row) copy.insert(copy.end(), rows[row], rows[row] + width);
  }
  return to_numpy(std::move(copy), {count, width});
}

// Gives Python a constructor that takes a struct's fields in order.
template <class T, class... Fields>
void bind_struct(nb::module_& m, const char* name) {
  nb::class_<T>(m, name).def("__init__",
                             [](T* self, Fields... fields) { new (self) T{std::move(fields)...}; });
}

void bind_matrices(nb::module_& m) {
  m.attr("PANEL") = kPanel;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Loops* loops : usable_loops()) names.emplace_back(loops->name);
    return names;
  });
  nb::enum_<Format>(m, "Format")
      .value("F32", Format::kF32)
      .value("F16", Format::kF16)
      .value("BF16", Format::kBF16)
      .value("Q8_0", Format::kQ8_0)
      .value("Q4_0", Format::kQ4_0)
      .value("Q5_0", Format::kQ5_0)
      .value("Q4_K", Format::kQ4_K)
      .value("Q5_K", Format::kQ5_K)
      .value("Q6_K", Format::kQ6_K)
      .value("MXFP4", Format::kMXFP4);
  nb::class_<Matrix>(m, "Matrix").def_prop_ro("outputs", [](const Matrix& matrix) {
    return matrix.packed.outputs;
  });
  nb::class_<ThreadPool>(m, "ThreadPool").def(nb::init<int>()).def("resize", &ThreadPool::resize);
  nb::class_<Cpu>(m, "Cpu")
      .def(
          "__init__",
          [](Cpu* cpu, ThreadPool& pool, const std::string& name) {
            new (cpu) Cpu(pool, loops_called(name));
          },
          nb::keep_alive<1, 2>())
      .def("allocate", &Cpu::allocate)
      .def("pack_rows", pack_rows)
      .def("multiply", multiply, "matrix"_a, "rows"_a, "out"_a.noconvert(), "high_precision"_a = false,
           "allowed"_a = nb::none(), "soft_cap"_a = 0.0f);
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
  bind_struct<KVLayer, int, int, int, bool, int>(m, "KVLayer");
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<>())
      .def("add_kv_layer", &Cache::add_kv_layer)
      .def("page_bytes", &Cache::page_bytes)
      .def("reserve", &Cache::reserve)
      .def("copy_page", &Cache::copy_page)
      .def("discard_page", &Cache::discard_page);
}

void bind_program(nb::module_& m) {
  nb::enum_<ActivationKind>(m, "ActivationKind")
      .value("IDENTITY", ActivationKind::kIdentity)
      .value("SILU", ActivationKind::kSilu)
      .value("GELU", ActivationKind::kGelu)
      .value("SIGMOID", ActivationKind::kSigmoid)
      .value("RELU_SQUARED", ActivationKind::kReluSquared)
      .value("CLAMPED_SWIGLU", ActivationKind::kClampedSwiglu);
  bind_struct<Activation, ActivationKind, float, float>(m, "Activation");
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
      .def("rms_norm", &Program::rms_norm)
      .def("linear", &Program::linear)
      .def("head_linear", &Program::head_linear)
      .def("add_bias", &Program::add_bias)
      .def("activate", &Program::activate, "out"_a, "source"_a, "times"_a.none(), "activation"_a)
      .def("gate_heads", &Program::gate_heads)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("concatenate", &Program::concatenate)
      .def("moe", &Program::moe)
      .def("lora", &Program::lora)
      .def("rope", &Program::rope)
      .def("scale_by_position", &Program::scale_by_position)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend)
      .def("convolve", &Program::convolve)
      .def("scan", &Program::scan, "out"_a, "source"_a, "steps"_a, "betas"_a.none(), "layer"_a)
      .def("keep_wanted", &Program::keep_wanted)
      .def("run", run);
}

// These take microseconds, so they keep the GIL: getting it back could take far longer.
void bind_sampling(nb::module_& m) {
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
      .def("top_k", [](const Loops& loops, Values values, int k) {
        return to_numpy(top_k(loops, span_of(values), k));
      });
  m.def("top_mass", [](Values keys, Values weights, double mass) {
    require(keys.size() == weights.size(), "each key needs a weight");
    return to_numpy(top_mass(span_of(keys), span_of(weights), mass));
  });
  m.def("draw", [](Values weights, double fraction) {
    require(weights.size() > 0, "there is nothing to draw from");
    return draw(span_of(weights), fraction);
  });
}

}  // namespace
}  // namespace tokenloom

NB_MODULE(_kernels, m) {
  nb::set_leak_warnings(false);  // a model may still be in use by a daemon thread when Python exits
  tokenloom::bind_matrices(m);
  tokenloom::bind_cache(m);
  tokenloom::bind_program(m);
  tokenloom::bind_sampling(m);
}
