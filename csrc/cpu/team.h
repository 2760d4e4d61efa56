// Runs one function on several threads: those of torch's own OpenMP pool, where there is one.
#pragma once

#include <pthread.h>

#include "../common/imports.h"

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <fenv.h>
#endif

namespace opbuild {

// The caller supplies these, so the library links to no OpenMP runtime and to no version of pthreads.
// OpenMP's three are null where there is no pool to use.
#define OPBUILD_THREAD_FUNCTIONS(X)                                                           \
  X(void, GOMP_parallel, void (*body)(void*), void* data, unsigned threads, unsigned flags)   \
  X(int, omp_get_thread_num, void)                                                            \
  X(int, omp_get_num_threads, void)                                                           \
  X(int, pthread_create, pthread_t*, const pthread_attr_t*, void* (*body)(void*), void* data) \
  X(int, pthread_join, pthread_t, void**)

struct ThreadApi {
  OPBUILD_THREAD_FUNCTIONS(OPBUILD_FUNCTION_POINTER)
};

inline ThreadApi thread_api;

// Round to nearest with subnormals kept, for a scope. torch.set_flush_denormal changes one thread only,
// which would make the result depend on the thread that got the work.
class DefaultFloatMode {
 public:
#if defined(__x86_64__)
  DefaultFloatMode() : saved_(__builtin_ia32_stmxcsr()) {
    if (unusual()) __builtin_ia32_ldmxcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (unusual()) __builtin_ia32_ldmxcsr(saved_);
  }

 private:
  static constexpr unsigned kDefault = 0x1f80, kStatusBits = 0x3f;
  bool unusual() const { return (saved_ & ~kStatusBits) != kDefault; }
  unsigned saved_;
#elif defined(__aarch64__)
  DefaultFloatMode() {
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved_));
    if (saved_) __asm__ volatile("msr fpcr, xzr" ::: "memory");
  }
  ~DefaultFloatMode() {
    if (saved_) __asm__ volatile("msr fpcr, %0" ::"r"(saved_) : "memory");
  }

 private:
  uint64_t saved_;
#else
  DefaultFloatMode() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
#endif
};

// Calls work(member, members) on each thread. OpenMP may grant fewer than the `size` asked for.
template <class Work>
struct Team {
  Work work;
  int size;

  void run() {
    if (size == 1) return as_member(0, 1);
    if (thread_api.GOMP_parallel) {
      const auto body = [](void* team) {
        static_cast<Team*>(team)->as_member(thread_api.omp_get_thread_num(),
                                            thread_api.omp_get_num_threads());
      };
      return thread_api.GOMP_parallel(body, this, unsigned(size), 0);
    }
    Branch root{this, 0};
    grow(&root);
  }

 private:
  struct Branch {
    Team* team;
    int member;
  };

  __attribute__((noinline)) void as_member(int member, int members) {
    const DefaultFloatMode mode;
    work(member, members);
  }

  // Without a pool, each member starts two more for the length of the call, or else does their work itself.
  static void* grow(void* argument) {
    const Branch self = *static_cast<Branch*>(argument);
    Branch branches[2] = {{self.team, 2 * self.member + 1}, {self.team, 2 * self.member + 2}};
    pthread_t threads[2];
    int started = 0;
    for (Branch& branch : branches) {
      if (branch.member >= self.team->size) break;
      if (thread_api.pthread_create(&threads[started], nullptr, grow, &branch) == 0) {
        ++started;
      } else {
        grow(&branch);
      }
    }
    self.team->as_member(self.member, self.team->size);
    while (started > 0) thread_api.pthread_join(threads[--started], nullptr);
    return nullptr;
  }
};

}  // namespace opbuild
