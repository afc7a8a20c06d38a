// The part of the Python module that decodes, packs and multiplies matrices.
#include "../dispatch.h"
#include "../formats/stored.h"
#include "../formats/trellis.h"
#include "../layout.h"
#include "arrays.h"

namespace tokenloom {
namespace {

using ByteArray = Array<const uint8_t>;
using Grid = std::optional<ByteArray>;

// The source, and how many rows it has.
std::pair<Source, int> source_of(const ByteArray& data, Format stored, int inputs, const Grid& grid) {
  const size_t row_bytes = stored_row_bytes(stored, inputs);
  require(row_bytes > 0 && data.size() % row_bytes == 0, "the data does not fit the shape");
  require((grid ? grid->size() : 0) == grid_bytes(stored), "the grid does not fit the format");
  return {{stored, data.data(), grid ? grid->data() : nullptr}, length(data.size() / row_bytes)};
}

void pack_rows(Cpu& cpu, const Matrix& matrix, int first, ByteArray data, Format stored, Grid grid) {
  const auto [source, count] = source_of(data, stored, matrix.packed.inputs, grid);
  nb::gil_scoped_release released;
  cpu.pack_rows(source, matrix, first, count);
}

void dequantize_rows(ThreadPool& pool, ByteArray data, Format stored, Grid grid, Array<float, 2> out) {
  const auto [source, count] = source_of(data, stored, length(out.shape(1)), grid);
  require(is_quantized(stored) && count == length(out.shape(0)), "the data does not fit the shape");
  nb::gil_scoped_release released;
  Cpu(pool, *usable_loops().front()).dequantize(source, count, length(out.shape(1)), out.data());
}

// The rows as a packed matrix of their own, for a file.
auto pack(Cpu& cpu, ByteArray data, Format stored, int outputs, int inputs, Format format, Grid grid) {
  Packed packed = packed_shape(outputs, inputs, format);
  auto* memory = new Memory(bytes_of(packed));
  const nb::capsule owner(memory, [](void* p) noexcept { delete static_cast<Memory*>(p); });
  packed.data = memory->as();
  pack_rows(cpu, {packed, nullptr}, 0, data, stored, grid);
  return nb::ndarray<nb::numpy, uint8_t>(packed.data, {bytes_of(packed)}, owner);
}

Matrix matrix_over(ByteArray data, int outputs, int inputs, Format format) {
  Packed packed = packed_shape(outputs, inputs, format);
  require(data.size() == bytes_of(packed) && reinterpret_cast<uintptr_t>(data.data()) % 64 == 0,
          "the data does not fit the shape, or is not aligned");
  packed.data = const_cast<uint8_t*>(data.data());
  return {packed, std::make_shared<ByteArray>(data), false};
}

void multiply(Cpu& cpu, const Matrix& matrix, Array<const float, 2> in, Array<float, 2> out,
              bool high_precision, std::optional<Mask> allowed, float soft_cap) {
  const int panels = panels_of(matrix.packed);
  require(length(in.shape(1)) == matrix.packed.blocks * kBlock, "inputs must be padded to whole blocks");
  require(out.shape(0) == in.shape(0) && length(out.shape(1)) == panels * kPanel,
          "outputs must fill whole panels");
  require(!allowed || length(allowed->size()) == panels, "the mask does not fit the outputs");
  nb::gil_scoped_release released;
  cpu.multiply({const_cast<float*>(in.data()), in.shape(1)}, length(in.shape(0)), matrix.packed,
               {out.data(), out.shape(1)},
               {.high_precision = high_precision,
                .allowed = allowed ? allowed->data() : nullptr,
                .soft_cap = soft_cap});
  cpu.pool.rest();
}

template <class T>
using Strided = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
using Indices = Array<const int32_t>;

template <class T>
View<T> view_of(const Strided<T>& array) {
  return {array.data(), int64_t(array.shape(0)), int64_t(array.shape(1)), array.stride(0), array.stride(1)};
}

}  // namespace

nb::class_<Cpu> bind_matrices(nb::module_& m) {
  m.attr("PANEL") = kPanel;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Loops* loops : usable_loops()) names.emplace_back(loops->name);
    return names;
  });
  nb::enum_<Format> formats(m, "Format");
#define TL_VALUE(name) formats.value(#name, Format::k##name);
  TL_VALUE(F32) TL_VALUE(F16) TL_VALUE(BF16) TL_QUANTIZED_FORMATS(TL_VALUE) TL_VALUE(Q8_H);
#undef TL_VALUE
  m.def("stored_row_bytes", stored_row_bytes);
  m.def("packed_size", [](int outputs, int inputs, Format format) {
    return bytes_of(packed_shape(outputs, inputs, format));
  });
  nb::class_<Matrix>(m, "Matrix")
      .def_static("over", matrix_over, "data"_a.noconvert(), "outputs"_a, "inputs"_a, "format"_a)
      .def_prop_ro("outputs", [](const Matrix& matrix) { return matrix.packed.outputs; });
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::init<int>())
      .def("resize", &ThreadPool::resize, "threads"_a, "placement"_a = Placement());
  m.def("dequantize", dequantize_rows, "pool"_a, "data"_a, "stored"_a, "grid"_a.none(), "out"_a.noconvert());
  return nb::class_<Cpu>(m, "Cpu")
      .def(
          "__init__",
          [](Cpu* cpu, ThreadPool& pool, const std::string& name) {
            new (cpu) Cpu(pool, loops_called(name));
          },
          nb::keep_alive<1, 2>())
      .def("allocate", &Cpu::allocate)
      .def("pack", pack, "data"_a, "stored"_a, "outputs"_a, "inputs"_a, "format"_a, "grid"_a = nb::none())
      .def("pack_rows", pack_rows, "matrix"_a, "first"_a, "data"_a, "stored"_a, "grid"_a = nb::none())
      .def("multiply", multiply, "matrix"_a, "rows"_a, "out"_a.noconvert(), "high_precision"_a = false,
           "allowed"_a = nb::none(), "soft_cap"_a = 0.0f);
}

void bind_decoders(nb::module_& m) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  m.def(
      "unpack_codes",
      [](ThreadPool& pool, const Strided<const uint32_t>& words, int bits, const Indices& places,
         const Strided<uint8_t>& out) {
        unpack_codes(pool, view_of(words), bits, span_of(places), view_of(out));
      },
      "pool"_a, "words"_a, "bits"_a, "places"_a, "out"_a.noconvert(), WithoutGil());
  m.def(
      "scale_codes",
      [](ThreadPool& pool, const Strided<const uint8_t>& codes, const Values& values, const Indices& groups,
         const Strided<const float>& scales, const Strided<const float>& zeros, const Strided<float>& out) {
        const Scaling scaling{span_of(values), span_of(groups), view_of(scales), view_of(zeros)};
        scale_codes(pool, view_of(codes), scaling, view_of(out));
      },
      "pool"_a, "codes"_a, "values"_a, "groups"_a, "scales"_a, "zeros"_a, "out"_a.noconvert(), WithoutGil());
  m.def(
      "decode_trellis",
      [](ThreadPool& pool, const Array<const uint32_t, 3>& words, const Values& values,
         const Values& input_scales, const Values& output_scales, const Array<float, 2>& out) {
        require(out.shape(0) == output_scales.size() && out.shape(1) == input_scales.size(),
                "the scales do not fit the matrix");
        decode_trellis(pool, {span_of(words), span_of(values), span_of(input_scales), span_of(output_scales)},
                       out.data());
      },
      "pool"_a, "words"_a, "values"_a, "input_scales"_a, "output_scales"_a, "out"_a.noconvert(),
      WithoutGil());
}

}  // namespace tokenloom
