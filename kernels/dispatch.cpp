#include "dispatch.h"

#include <stdexcept>

#if defined(TOKENLOOM_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(TOKENLOOM_X86)
#include <cpuid.h>
#elif defined(TOKENLOOM_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(TOKENLOOM_ARM) && defined(_WIN32)
#include <windows.h>
#elif defined(TOKENLOOM_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace tokenloom {
namespace {

#ifdef TOKENLOOM_X86
struct Registers {
  unsigned eax, ebx, ecx, edx;
};

Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
#ifdef _MSC_VER
  int raw[4];
  __cpuidex(raw, static_cast<int>(leaf), static_cast<int>(subleaf));
  return {unsigned(raw[0]), unsigned(raw[1]), unsigned(raw[2]), unsigned(raw[3])};
#else
  Registers result;
  __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
  return result;
#endif
}

// The registers that the operating system saves when it switches threads.
unsigned saved_state() {
#ifdef _MSC_VER
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

CpuFeatures detect_features() {
  constexpr unsigned kFma = 1u << 12, kXsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
  constexpr unsigned kAvx2 = 1u << 5, kAvx512F = 1u << 16, kAvx512Bw = 1u << 30, kVnni = 1u << 11;
  constexpr unsigned kAvxVnni = 1u << 4;
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  CpuFeatures features;
  if (cpuid(0).eax < 7 || !has(cpuid(1).ecx, kFma | kXsave | kAvx | kF16c)) return features;
  const Registers extended = cpuid(7);
  features.avx2 = has(saved_state(), kYmmState) && has(extended.ebx, kAvx2);
  features.avx_vnni = features.avx2 && extended.eax >= 1 && has(cpuid(7, 1).eax, kAvxVnni);
  features.avx512 = features.avx2 && has(saved_state(), kZmmState) && has(extended.ebx, kAvx512F | kAvx512Bw);
  features.avx512_vnni = features.avx512 && has(extended.ecx, kVnni);
  return features;
}
#else
CpuFeatures detect_features() {
  CpuFeatures features;
#if defined(TOKENLOOM_ARM) && defined(__linux__)
  features.neon_dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  features.neon_i8mm = features.neon_dot_product && (getauxval(AT_HWCAP2) & kI8mm) != 0;
#elif defined(TOKENLOOM_ARM) && defined(_WIN32)
  features.neon_dot_product = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(TOKENLOOM_ARM) && defined(__APPLE__)
  features.neon_dot_product = true;
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  features.neon_i8mm =
      sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0) == 0 && has_i8mm;
#endif
  return features;
}
#endif

}  // namespace

std::vector<const Loops*> loops_for([[maybe_unused]] const CpuFeatures& features) {
  std::vector<const Loops*> found;
#if defined(TOKENLOOM_X86)
  if (features.avx512_vnni) found.push_back(&kAvx512VnniLoops);
  if (features.avx512) found.push_back(&kAvx512Loops);
#ifdef TOKENLOOM_AVX_VNNI
  if (features.avx_vnni) found.push_back(&kAvxVnniLoops);
#endif
  if (features.avx2) found.push_back(&kAvx2Loops);
#elif defined(TOKENLOOM_ARM)
#ifdef TOKENLOOM_I8MM
  if (features.neon_i8mm) found.push_back(&kNeonI8mmLoops);
#endif
  if (features.neon_dot_product) found.push_back(&kNeonLoops);
#endif
  found.push_back(&kPortableLoops);
  return found;
}

const std::vector<const Loops*>& usable_loops() {
  static const auto usable = loops_for(detect_features());
  return usable;
}

const Loops& loops_called(const std::string& name) {
  for (const Loops* loops : usable_loops()) {
    if (name == loops->name) return *loops;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

}  // namespace tokenloom
