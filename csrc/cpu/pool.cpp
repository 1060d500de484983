// Written on pthreads, so that the library does not depend on the version of libstdc++ that the process has loaded.
#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>

namespace shardwise {
namespace {

struct Job {
  void (*task)(const void*, int64_t);
  const void* context;
  int64_t count;
  int64_t next;
  fenv_t rounding;  // torch.set_flush_denormal is per thread, and results must not depend on who ran a task.

  // Tasks are claimed one by one, so a worker that wakes late or shares its core holds nobody up.
  void drain() {
    for (int64_t index; (index = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count;) task(context, index);
  }
};

struct Pool {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
  pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
  Job* job = nullptr;
  int64_t workers = 0;
  int64_t seats = 0;  // How many more workers may join the job.
  int64_t busy = 0;
};

Pool pool;

// A forked child has none of the workers, and may have been born with the mutex held.
__attribute__((constructor)) void forget_workers_on_fork() {
  pthread_atfork(nullptr, nullptr, [] { pool = Pool(); });
}

void* work(void*) {
  pthread_mutex_lock(&pool.mutex);
  for (;;) {
    while (pool.seats == 0) pthread_cond_wait(&pool.posted, &pool.mutex);
    --pool.seats;
    ++pool.busy;
    Job* const job = pool.job;
    pthread_mutex_unlock(&pool.mutex);
    fesetenv(&job->rounding);
    job->drain();
    pthread_mutex_lock(&pool.mutex);
    pool.seats = 0;
    if (--pool.busy == 0) pthread_cond_signal(&pool.finished);
  }
  return nullptr;
}

// If the system refuses a thread, the job runs on those there are.
void hire(int64_t wanted) {
  if (pool.workers >= wanted) return;
  // Workers inherit a full mask, so that signals go to threads that Python knows.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (pthread_t thread; pool.workers < wanted && pthread_create(&thread, nullptr, work, nullptr) == 0;) {
    pthread_detach(thread);
    ++pool.workers;
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

// False if another caller has the pool.
bool post(Job& job, int64_t seats) {
  fegetenv(&job.rounding);
  pthread_mutex_lock(&pool.mutex);
  const bool vacant = pool.job == nullptr;
  if (vacant) {
    hire(seats);
    pool.job = &job;
    pool.seats = seats;
  }
  pthread_mutex_unlock(&pool.mutex);
  if (vacant) pthread_cond_broadcast(&pool.posted);
  return vacant;
}

void retire() {
  pthread_mutex_lock(&pool.mutex);
  pool.seats = 0;
  while (pool.busy > 0) pthread_cond_wait(&pool.finished, &pool.mutex);
  pool.job = nullptr;
  pthread_mutex_unlock(&pool.mutex);
}

}  // namespace

void run_tasks(int64_t threads, int64_t count, void (*task)(const void*, int64_t), const void* context) {
  Job job{task, context, count, 0, {}};
  const int64_t seats = (threads < count ? threads : count) - 1;
  const bool shared = seats > 0 && post(job, seats);
  job.drain();
  if (shared) retire();
}

}  // namespace shardwise
