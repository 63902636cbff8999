// The dropout mask of docs/dropout.md, for the CPU.
// A plain C interface with no torch headers, so that one binary serves every PyTorch release.

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

// Picks the widest vectors at load time, which needs glibc's indirect functions.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace {

constexpr int64_t kBatchOctets = 64;          // Philox calls made side by side
constexpr int64_t kElementsPerTask = 1 << 16;  // below this a thread costs more than it saves

using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

struct Mask {
  void* out;            // flags, or with `values` those values after dropout
  const float* values;  // may be null
  float scale;
  const int64_t* row_ids;
  int64_t width;
  uint64_t seed;
  uint32_t stream;
  uint32_t threshold;
};

// Writes eight flags for each of `count` octets of a row.
WIDEST_VECTORS void fill_octets(const Mask& mask, uint64_t row, uint32_t first, int count, uint8_t* flags) {
  const uint64_t seed = mask.seed;
  const uint32_t stream = mask.stream, threshold = mask.threshold;
  uint32_t words[kBatchOctets * 4];
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    uint32_t c0 = first + i, c1 = uint32_t(row), c2 = uint32_t(row >> 32), c3 = stream;
    uint32_t k0 = uint32_t(seed), k1 = uint32_t(seed >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
      const uint64_t left = uint64_t(c0) * 0xD2511F53u, right = uint64_t(c2) * 0xCD9E8D57u;
      c0 = uint32_t(right >> 32) ^ c1 ^ k0;
      c2 = uint32_t(left >> 32) ^ c3 ^ k1;
      c1 = uint32_t(right);
      c3 = uint32_t(left);
      k0 += 0x9E3779B9u;
      k1 += 0xBB67AE85u;
    }
    words[4 * i] = c0;
    words[4 * i + 1] = c1;
    words[4 * i + 2] = c2;
    words[4 * i + 3] = c3;
  }
#pragma omp simd
  for (int i = 0; i < 4 * count; ++i) {
    flags[2 * i] = (words[i] & 0xFFFFu) >= threshold;
    flags[2 * i + 1] = (words[i] >> 16) >= threshold;
  }
}

WIDEST_VECTORS void drop(const float* values, const uint8_t* flags, float scale, int64_t count, float* out) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    // On the bits, because a compiler will not vectorize a choice between floats that might trap.
    const float scaled = values[i] * scale;
    uint32_t bits;
    std::memcpy(&bits, &scaled, sizeof bits);
    bits &= -uint32_t(flags[i]);
    std::memcpy(out + i, &bits, sizeof bits);
  }
}

void fill_rows(int64_t begin, int64_t end, void* context) {
  const Mask& mask = *static_cast<const Mask*>(context);
  uint8_t flags[kBatchOctets * 8];
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < mask.width; column += kBatchOctets * 8) {
      const int64_t columns = std::min(kBatchOctets * 8, mask.width - column);
      fill_octets(mask, mask.row_ids[row], uint32_t(column / 8), int((columns + 7) / 8), flags);
      const int64_t first = row * mask.width + column;
      if (mask.values == nullptr) {
        std::memcpy(static_cast<uint8_t*>(mask.out) + first, flags, columns);
      } else {
        drop(mask.values + first, flags, mask.scale, columns, static_cast<float*>(mask.out) + first);
      }
    }
  }
}

}  // namespace

// Fills `out`, [rows, width], with a byte that is 1 for a kept element or, given `values`, with
// those times `scale` where kept and 0 elsewhere. A null `parallel_for` means one thread.
extern "C" EXPORT void dropout_mask(void* out, const float* values, float scale, const int64_t* row_ids,
                                    int64_t rows, int64_t width, int64_t seed, int64_t stream,
                                    int64_t threshold, ParallelFor parallel_for) {
  Mask mask{out, values, scale, row_ids, width, uint64_t(seed), uint32_t(stream), uint32_t(threshold)};
  const int64_t grain = std::max<int64_t>(1, kElementsPerTask / width);
  if (parallel_for == nullptr || parallel_for(0, rows, grain, fill_rows, &mask) != 0) {
    fill_rows(0, rows, &mask);
  }
}
