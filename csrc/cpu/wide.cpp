// The update with smaller masters or moments, in AVX-512. It alone does enough arithmetic for each byte to gain by that.
#define SW_ONLY_COMPACT
// GCC 12 warns of the undefined vectors in its own intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include "compact.h"
#include "loops.h"

namespace shardwise {

void update_compact_avx512(const Update& job, const Tile& tile, double* sums) {
  with_rule(job, [&](auto rule) { update_compact<decltype(rule)>(job, tile, sums); });
}

}  // namespace shardwise
