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
using SpanTuple = std::tuple<std::vector<int32_t>, int, std::vector<int32_t>, int, int>;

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

Matrix pack(Cpu& cpu, Array<const uint8_t> data, Format stored, int outputs, int inputs, Format format) {
  const size_t row_bytes = stored_row_bytes(stored, inputs);
  require(row_bytes > 0 && data.size() == row_bytes * outputs, "the data does not fit the shape");
  nb::gil_scoped_release released;
  return cpu.pack({stored, data.data()}, outputs, inputs, format);
}

void multiply(Cpu& cpu, const Matrix& matrix, Array<const float, 2> in, Array<float, 2> out,
              bool high_precision, std::optional<Mask> allowed) {
  const int panels = ceil_div(matrix.packed.outputs, kPanel);
  require(length(in.shape(1)) == matrix.packed.blocks * kBlock, "inputs must be padded to whole blocks");
  require(out.shape(0) == in.shape(0) && length(out.shape(1)) == panels * kPanel,
          "outputs must fill whole panels");
  require(!allowed || length(allowed->size()) == panels, "the mask does not fit the outputs");
  const Target target{&matrix.packed, {out.data(), out.shape(1)}};
  nb::gil_scoped_release released;
  cpu.multiply({const_cast<float*>(in.data()), in.shape(1)}, length(in.shape(0)), {&target, 1},
               {.high_precision = high_precision, .allowed = allowed ? allowed->data() : nullptr});
  cpu.pool.rest();
}

auto run(Program& program, std::vector<SpanTuple> tuples, Program::Buffer result) {
  std::vector<Span> spans;
  size_t count = 0;
  for (auto& [tokens, start, pages, wanted, lora_id] : tuples) {
    spans.push_back({std::move(tokens), start, std::move(pages), wanted, lora_id});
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

void moe(Program& program, Program::Buffer target, Program::Buffer in, Program::Buffer scores,
         const std::vector<std::tuple<Matrix, Matrix, Matrix>>& experts, int active, bool normalize,
         bool accumulate) {
  MoE layer{{}, active, normalize};
  for (const auto& [gate, up, down] : experts) layer.experts.push_back({gate, up, down});
  program.moe(target, in, scores, std::move(layer), accumulate);
}

void bind_model(nb::module_& m) {
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("PANEL") = kPanel;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Loops* loops : usable_loops()) names.emplace_back(loops->name);
    return names;
  });
  m.def("page_bytes", [](int layers, int kv_heads, int head_size) {
    return KVCacheShape{layers, kv_heads, head_size}.page_bytes();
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
      .value("Q6_K", Format::kQ6_K);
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
      .def("pack", pack)
      .def("multiply", multiply, "matrix"_a, "rows"_a, "out"_a.noconvert(), "high_precision"_a = false,
           "allowed"_a = nb::none());
  nb::class_<KVCache>(m, "KVCache")
      .def("__init__", [](KVCache* cache, int layers, int kv_heads, int head_size,
                          int pages) { new (cache) KVCache({layers, kv_heads, head_size}, pages); })
      .def("copy_page", &KVCache::copy_page)
      .def("discard_page", &KVCache::discard_page);
  nb::class_<Program>(m, "Program")
      .def(nb::init<Cpu&, KVCache&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("buffer", &Program::buffer)
      .def("rope_table", &Program::rope_table)
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("linear", &Program::linear)
      .def("add_bias", &Program::add_bias)
      .def("rope", &Program::rope)
      .def("attend", &Program::attend)
      .def("glu", &Program::glu)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("moe", moe)
      .def("lora", &Program::lora)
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
  tokenloom::bind_model(m);
  tokenloom::bind_sampling(m);
}
