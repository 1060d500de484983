// Stands in for the toolkit's header, so that a host compiler can build csrc/cuda. build.py rewrites each
// `kernel<<<...>>>(...)` as `emulator::launch("kernel", kernel, ...)(...)`.
#pragma once

// These are the toolkit's own: their conversions have host versions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include <functional>

#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static  // Blocks run one after another.
#define __grid_constant__
#define __launch_bounds__(...)

#ifndef __DRIVER_TYPES_H__
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration = 9 };
struct cudaFuncAttributes {};
typedef struct CUstream_st* cudaStream_t;
#endif

extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

void __syncthreads();
double __shfl_down_sync(unsigned mask, double value, int distance);
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int lanes);
double atomicAdd(double* total, double value);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetLastError();
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Kernel>
void cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {}

namespace emulator {

void submit(const char* name, dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread);

template <class Kernel>
auto launch(const char* name, Kernel kernel, dim3 grid, dim3 block, int /*shared_bytes*/, cudaStream_t stream) {
  return [=](auto... arguments) { submit(name, grid, block, stream, [=] { kernel(arguments...); }); };
}

}  // namespace emulator
