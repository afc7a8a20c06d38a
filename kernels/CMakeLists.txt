option(TOKENLOOM_WERROR "Treat compiler warnings as errors" OFF)

if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR "MinGW's GCC gives wrong bits, since its fmaf rounds wrongly. Use MSVC or clang.")
endif()

add_library(tokenloom_kernels STATIC
  attention.cpp attention_plan.cpp cache.cpp cpu.cpp dispatch.cpp experts.cpp linear.cpp lora.cpp memory.cpp
  operand.cpp portable_math.cpp program.cpp recurrence.cpp router.cpp row_operations.cpp sampling.cpp
  select.cpp sequence_operations.cpp thread_pool.cpp formats/codes.cpp formats/stored.cpp formats/trellis.cpp
  isa/portable.cpp)
set_target_properties(tokenloom_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
if(NOT MSVC)  # the fallback gains little from -O3, and would take a quarter of the build
  set_source_files_properties(isa/portable.cpp PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-ftree-vectorize>")
endif()
find_package(Threads REQUIRED)
target_link_libraries(tokenloom_kernels PUBLIC Threads::Threads)

# The compiler must not fuse or reorder floating-point operations: each tile shape is compiled apart, and all
# of them have to round alike.
if(MSVC)
  target_compile_options(tokenloom_kernels PUBLIC /W3 /fp:precise $<$<BOOL:${TOKENLOOM_WERROR}>:/WX>)
else()
  target_compile_options(tokenloom_kernels PUBLIC
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math $<$<BOOL:${TOKENLOOM_WERROR}>:-Werror>)
endif()

# Ask the compiler what it targets, since the host may differ. Only the files in isa/ get instruction-set flags.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error
  #endif
  int main() {}" TOKENLOOM_X86)
check_cxx_source_compiles("
  #if !defined(__aarch64__) && !defined(_M_ARM64)
  #error
  #endif
  int main() {}" TOKENLOOM_ARM)

function(add_instruction_set name flags)
  target_sources(tokenloom_kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
endfunction()

# Left out if the compiler is too old to know the last of the flags.
include(CheckCXXCompilerFlag)
function(add_newer_instruction_set name flags macro)
  list(GET flags -1 newest)
  check_cxx_compiler_flag(${newest} ${macro})
  if(${macro})
    add_instruction_set(${name} "${flags}")
    target_compile_definitions(tokenloom_kernels PRIVATE ${macro})
  endif()
endfunction()

if(TOKENLOOM_X86)
  target_compile_definitions(tokenloom_kernels PRIVATE TOKENLOOM_X86)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    add_instruction_set(avx2 "/arch:AVX2")
    add_newer_instruction_set(avx_vnni "/arch:AVX2" TOKENLOOM_AVX_VNNI)
    add_instruction_set(avx512 "/arch:AVX512")
    add_instruction_set(avx512_vnni "/arch:AVX512")
  else()
    add_instruction_set(avx2 "-mavx2;-mfma;-mf16c")
    add_newer_instruction_set(avx_vnni "-mavx2;-mfma;-mf16c;-mavxvnni" TOKENLOOM_AVX_VNNI)
    add_instruction_set(avx512 "-mavx2;-mfma;-mf16c;-mavx512f;-mavx512bw")
    add_instruction_set(avx512_vnni "-mavx2;-mfma;-mf16c;-mavx512f;-mavx512bw;-mavx512vnni")
  endif()
elseif(TOKENLOOM_ARM)
  target_compile_definitions(tokenloom_kernels PRIVATE TOKENLOOM_ARM)
  # GCC would move all of a tile's loads to its start, and then have to spill them.
  target_compile_options(tokenloom_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    add_instruction_set(neon "")
  else()
    add_instruction_set(neon "-march=armv8.2-a+dotprod")
    add_newer_instruction_set(neon_i8mm "-march=armv8.2-a+dotprod+i8mm" TOKENLOOM_I8MM)
  endif()
endif()
