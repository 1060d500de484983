// Counters in memory shared between processes. Linux only.
#ifdef __linux__

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../common/abi.h"

namespace {

// Ranks in step arrive within microseconds of each other, sooner than a sleeper can be woken.
constexpr int64_t kSpinNanoseconds = 50000;
constexpr int64_t kSecond = 1000000000;

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

// The signed difference stays right when the counter wraps around.
bool reached(uint32_t counter, uint32_t value) { return int32_t(counter - value) >= 0; }

void relax() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

}  // namespace

SW_EXPORT void sw_signal(uint32_t* counter, uint32_t value) {
  __atomic_store_n(counter, value, __ATOMIC_RELEASE);
  syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Sleeps at most once, and may return 0 early. The caller loops, which lets Python run its signal handlers.
SW_EXPORT int sw_wait(uint32_t* counter, uint32_t value, int64_t nanoseconds) {
  const int64_t start = now();
  for (;;) {
    const uint32_t seen = __atomic_load_n(counter, __ATOMIC_ACQUIRE);
    if (reached(seen, value)) return 1;
    const int64_t spent = now() - start, left = nanoseconds - spent;
    if (left <= 0) return 0;
    if (spent >= kSpinNanoseconds) {
      const timespec timeout{time_t(left / kSecond), long(left % kSecond)};
      syscall(SYS_futex, counter, FUTEX_WAIT, seen, &timeout, nullptr, 0);
      return reached(__atomic_load_n(counter, __ATOMIC_ACQUIRE), value);
    }
    relax();
  }
}

#endif
