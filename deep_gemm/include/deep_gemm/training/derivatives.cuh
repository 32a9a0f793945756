// The derivatives of the activations in `epilogues/activation_function.cuh`. A value on a limit counts as within it, as
// it does for `torch.clamp`.
#pragma once

#include <deep_gemm/epilogues/activation_function.cuh>

namespace deep_gemm::training {

// An activation, and its derivatives by its two inputs.
struct Slopes {
    float value, gate, up;
};

DG_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Calls `apply(function)` with the function of a gate and an up value.
template <bool kGated, class Apply>
DG_DEVICE void with_slopes(const Activation& f, Apply apply) {
    if constexpr (!kGated) {
        apply([](float, float up) { return Slopes{Activation::squared_relu(up), 0, up <= 0 ? 0 : 2 * up}; });
    } else if (f.soft_caps) {
        apply([&, to_gate = __fdividef(1, f.gate_limit), to_up = __fdividef(1, f.up_limit)](float gate, float up) {
            const float of_gate = Activation::fast_tanh(gate * to_gate), of_up = Activation::fast_tanh(up * to_up);
            const float s = sigmoid(gate), left = f.gate_limit * of_gate * s, right = f.up_limit * of_up;
            const float slope = s * (1 - of_gate * of_gate) + left * (1 - s);
            return Slopes{left * right, slope * right, left * (1 - of_up * of_up)};
        });
    } else {
        apply([&](float gate, float up) {
            const float g = Activation::at_most(gate, f.gate_limit), cubic = f.cubic * g * g;
            const float s = sigmoid(g * (f.alpha + cubic)), swish = g * s;
            const float slope = s + swish * (1 - s) * (f.alpha + 3 * cubic);
            const float left = Activation::at_most(swish, f.output_limit);
            const float right = Activation::clip(up, f.up_limit) + f.beta;
            const bool flat = gate > f.gate_limit || swish > f.output_limit;
            return Slopes{left * right, flat ? 0 : slope * right, fabsf(up) > f.up_limit ? 0 : left};
        });
    }
}

}  // namespace deep_gemm::training
