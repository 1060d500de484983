// Runs CUDA kernels on the host. A block's threads are fibers, which take turns at barriers and shuffles.
#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "../gpu.h"
#include "cuda_runtime.h"

uint3 threadIdx, blockIdx;
dim3 gridDim;

// Saves this fiber's registers and stack pointer, and resumes another. swapcontext would add two system calls.
extern "C" void switch_fiber(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace {

constexpr int kMaxThreads = 1024, kWarp = 32, kSavedRegisters = 6;

enum Status { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* stack_pointer;
  Status status;
  alignas(16) char stack[1 << 15];
};

// What a kernel has read, or written, of one allocation.
struct Span {
  const char *block_begin, *block_end, *begin, *end;
  bool writes;
};

using Graph = std::vector<std::function<void(int stream)>>;

Fiber fibers[kMaxThreads];
double lanes[kMaxThreads];
void* scheduler;
const std::function<void()>* kernel;
std::vector<Span> spans;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int device = 0;
Graph* capture;
int capturing_stream;

void pause(Status reason) {
  fibers[threadIdx.x].status = reason;
  switch_fiber(&fibers[threadIdx.x].stack_pointer, scheduler);
}

void run_thread() {
  (*kernel)();
  pause(kDone);
}

// Makes these threads ready, if all of them have come to the same place.
bool wake(int first, int count, Status place) {
  Fiber *const begin = fibers + first, *const end = begin + count;
  if (!std::all_of(begin, end, [&](const Fiber& fiber) { return fiber.status == place; })) return false;
  std::for_each(begin, end, [](Fiber& fiber) { fiber.status = kReady; });
  return true;
}

void run_warp(int first, int count) {
  do {
    for (int thread = first; thread < first + count; ++thread) {
      if (fibers[thread].status != kReady) continue;
      threadIdx.x = thread;
      switch_fiber(&scheduler, fibers[thread].stack_pointer);
    }
  } while (wake(first, count, kAtShuffle));
}

// Each warp runs as far as it can alone, the lowest first, so that a missing barrier reads stale shared memory.
bool run_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    void** return_address = reinterpret_cast<void**>(std::end(fibers[thread].stack)) - 2;
    *return_address = reinterpret_cast<void*>(run_thread);
    fibers[thread].stack_pointer = return_address - kSavedRegisters;
    fibers[thread].status = kReady;
  }
  do {
    for (int first = 0; first < threads; first += kWarp) run_warp(first, std::min(kWarp, threads - first));
  } while (wake(0, threads, kAtBarrier));
  return wake(0, threads, kDone);
}

void run_grid(const std::string& name, dim3 grid, dim3 block, int stream, const std::function<void()>& thread) {
  gpu::with_device_access([&] {
    gpu::begin_work(stream);
    gpu::count("kernels");
    gridDim = grid;
    kernel = &thread;
    spans.clear();
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = grid.x; x-- > 0;) {  // Backwards, since a kernel must not count on the order of its blocks.
        blockIdx = {x, y, 0};
        if (!run_block(block.x)) gpu::fault("divergence: in " + name + ", threads left while others waited for them");
      }
    }
    for (const Span& span : spans) gpu::use(span.begin, span.end - span.begin, span.writes, stream, name);
  });
}

void touch(const char* address, size_t bytes, bool writes) {
  for (Span& span : spans) {
    if (span.writes == writes && span.block_begin <= address && address < span.block_end) {
      span.begin = std::min(span.begin, address);
      span.end = std::max(span.end, address + bytes);
      return;
    }
  }
  Span span{nullptr, nullptr, address, address + bytes, writes};
  if (gpu::find_block(address, &span.block_begin, &span.block_end)) spans.push_back(span);
}

}  // namespace

void __syncthreads() { pause(kAtBarrier); }

double __shfl_down_sync(unsigned, double value, int distance) {
  lanes[threadIdx.x] = value;
  pause(kAtShuffle);
  if (threadIdx.x % kWarp + distance < kWarp) value = lanes[threadIdx.x + distance];
  pause(kAtShuffle);
  return value;
}

unsigned __shfl_xor_sync(unsigned, unsigned value, int flipped) {
  lanes[threadIdx.x] = value;
  pause(kAtShuffle);
  value = unsigned(lanes[threadIdx.x ^ flipped]);
  pause(kAtShuffle);
  return value;
}

// Several streams may add to one total, so this counts as a read: it races only with plain writes.
double atomicAdd(double* total, double value) {
  touch(reinterpret_cast<const char*>(total), sizeof *total, false);
  return std::exchange(*total, *total + value);
}

cudaError_t cudaSetDevice(int index) {
  gpu::open_context(device = index);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

void emulator::submit(const char* name, dim3 grid, dim3 block, cudaStream_t handle, std::function<void()> thread) {
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || block.x > kMaxThreads) {
    last_error = cudaErrorInvalidConfiguration;
    return;
  }
  const int stream = handle == nullptr ? device : int(reinterpret_cast<intptr_t>(handle));
  const auto run = [=](int on) { run_grid(name, grid, block, on, thread); };
  if (capture != nullptr && stream == capturing_stream) {
    capture->push_back(run);
  } else {
    run(stream);
  }
}

extern "C" {

Graph* emulator_begin_capture(int stream) {
  capturing_stream = stream;
  return capture = new Graph;
}

void emulator_end_capture() { capture = nullptr; }

void emulator_replay(const Graph* graph, int stream) {
  for (const auto& run : *graph) run(stream);
}

// With -fsanitize=kernel-address the compiler calls these for every access of a kernel.
#define ACCESS_HOOKS(bytes)                                                          \
  void __asan_load##bytes##_noabort(char* address) { touch(address, bytes, false); } \
  void __asan_store##bytes##_noabort(char* address) { touch(address, bytes, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __asan_loadN_noabort(char* address, size_t bytes) { touch(address, bytes, false); }
void __asan_storeN_noabort(char* address, size_t bytes) { touch(address, bytes, true); }
void __asan_handle_no_return() {}
}
