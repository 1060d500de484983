// A small thread pool. Not OpenMP: its pool hangs in a forked child, and a second runtime beside torch's can abort.
#pragma once

#include <stdint.h>

namespace shardwise {

// Runs task(context, i) for each i in [0, count) on up to `threads` threads, the caller's among them.
void run_tasks(int64_t threads, int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class Task>
void parallel_for(int64_t threads, int64_t count, const Task& task) {
  run_tasks(
      threads, count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); }, &task);
}

}  // namespace shardwise
