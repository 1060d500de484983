// The optimizers' arithmetic on one element. Each library instantiates its loops for every rule.
// `first` and `second` are the element's state, of which a rule has kStates.
#pragma once

#include "maths.h"

namespace shardwise {

template <int kStateCount, bool kMeasuring = false, bool kTrusting = false>
struct Traits {
  static constexpr int kStates = kStateCount;
  // Leaves the weights alone, and adds up the squares of the weights and of what `apply` returns.
  static constexpr bool kMeasures = kMeasuring;
  // Reads those sums in place of a gradient, and leaves the state alone.
  static constexpr bool kTrusts = kTrusting;
};

template <class F>
SW_INLINE F decayed_gradient(const Factors& k, F grad, F weight) {
  grad = grad * k.grad_scale;
  return k.l2 != 0.0f ? grad + k.l2 * weight : grad;
}

// The order of operations is that of torch.optim.Adam with foreach=False.
struct Adam : Traits<2> {
  template <class F, class Sqrt>
  SW_INLINE void apply(const Factors& k, F grad, F& weight, F& first, F& second, Sqrt square_root) {
    grad = decayed_gradient(k, grad, weight);
    // Interpolating from the nearer end keeps beta1 = 0 exact.
    const F gap = grad - first;
    first = k.blend1 < 0.5f ? first + k.blend1 * gap : grad - gap * (1.0f - k.blend1);
    second = second * k.beta2 + k.blend2 * grad * grad;
    const F root = square_root(second);
    const F denominator = (k.root_correction2 == 1.0f ? root : root / k.root_correction2) + k.eps;
    weight = weight * k.shrink - k.step_size * first / denominator;
  }
};

// LAMB works this out in both of its passes, which is cheaper than a buffer to keep it in.
template <class F, class Sqrt>
SW_INLINE F lamb_direction(const Factors& k, F weight, F first, F second, Sqrt square_root) {
  return first / (square_root(second + k.inner_eps) + k.eps) + k.l2 * weight;
}

struct LambMoments : Traits<2, true> {
  template <class F, class Sqrt>
  SW_INLINE F apply(const Factors& k, F grad, F& weight, F& first, F& second, Sqrt square_root) {
    grad = grad * k.grad_scale;
    first = first * k.beta1 + k.blend1 * grad;
    second = second * k.beta2 + k.blend2 * grad * grad;
    return lamb_direction(k, weight, first, second, square_root);
  }
};

// The step size already includes the trust ratio: see find_tile.
struct Lamb : Traits<2, false, true> {
  template <class F, class Sqrt>
  SW_INLINE void apply(const Factors& k, F, F& weight, F& first, F& second, Sqrt square_root) {
    weight = weight - k.step_size * lamb_direction(k, weight, first, second, square_root);
  }
};

struct Lion : Traits<1> {
  template <class F, class Sqrt>
  SW_INLINE void apply(const Factors& k, F grad, F& weight, F& first, F&, Sqrt) {
    grad = grad * k.grad_scale;
    const F blend = first * k.beta1 + k.blend1 * grad, zero{};
    weight = weight * k.shrink - (blend > zero ? zero + k.step_size : blend < zero ? zero - k.step_size : zero);
    first = first * k.beta2 + k.blend2 * grad;
  }
};

struct Adagrad : Traits<1> {
  template <class F, class Sqrt>
  SW_INLINE void apply(const Factors& k, F grad, F& weight, F& first, F&, Sqrt square_root) {
    grad = decayed_gradient(k, grad, weight);
    first = first + grad * grad;
    weight = weight - k.step_size * grad / (square_root(first) + k.eps);
  }
};

// With momentum, the second pair of factors mixes the buffer and the gradient, which covers Nesterov's form.
template <int kStateCount>
struct Sgd : Traits<kStateCount> {
  template <class F, class Sqrt>
  SW_INLINE void apply(const Factors& k, F grad, F& weight, F& first, F&, Sqrt) {
    grad = decayed_gradient(k, grad, weight);
    if constexpr (kStateCount > 0) {
      first = first * k.beta1 + k.blend1 * grad;
      grad = first * k.beta2 + k.blend2 * grad;
    }
    weight = weight * k.shrink - k.step_size * grad;
  }
};

// Calls run(rule) with a value of the type that `job` names.
template <class Run>
static inline void with_rule(const Update& job, Run run) {
  switch (job.rule) {
    case kAdam: return run(Adam{});
    case kLambMoments: return run(LambMoments{});
    case kLamb: return run(Lamb{});
    case kLion: return run(Lion{});
    case kAdagrad: return run(Adagrad{});
    case kSgd: return job.first != nullptr ? run(Sgd<1>{}) : run(Sgd<0>{});
  }
}

// Calls body(rule, weight, grad) with values of the three types that `job` names.
template <class Body>
static inline void with_types(const Update& job, Body body) {
  with_rule(job, [&](auto rule) {
    with_type(job.weight_dtype, [&](auto weight) {
      if constexpr (decltype(rule)::kTrusts) {
        body(rule, weight, float{});
      } else {
        with_type(job.grad_dtype, [&](auto grad) { body(rule, weight, grad); });
      }
    });
  });
}

}  // namespace shardwise
