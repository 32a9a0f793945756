// The activations of expert layers. Their constants come at launch, so one kernel serves them all.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm {

// With g' = min(g, gate_limit), a gated one is
//
//     min(g' sigmoid(g' (alpha + cubic g'^2)), output_limit) (clip(u, up_limit) + beta)
//
// which covers SwiGLU with any clamps, and GELU's tanh form. With `soft_caps` the two limits are caps of a tanh
// instead.
struct Activation {
    float gate_limit, up_limit, output_limit, alpha, cubic, beta;
    int soft_caps;

    // Calls `apply(function)` with the function of a gate and an up value: the choice is made once for many values.
    template <class Apply>
    DG_DEVICE void with_gated_function(Apply apply) const {
        if (soft_caps) {
            apply([&, to_gate = __fdividef(1, gate_limit), to_up = __fdividef(1, up_limit)](float gate, float up) {
                const float capped = gate_limit * fast_tanh(gate * to_gate);
                return __fdividef(capped, 1 + __expf(-gate)) * (up_limit * fast_tanh(up * to_up));
            });
        } else {
            apply([&](float gate, float up) {
                gate = at_most(gate, gate_limit);
                const float swish = __fdividef(gate, 1 + __expf(-gate * fmaf(cubic * gate, gate, alpha)));
                return at_most(swish, output_limit) * (clip(up, up_limit) + beta);
            });
        }
    }

    // The only one with no gate.
    DG_DEVICE static float squared_relu(float up) { return up <= 0 ? 0 : up * up; }

    // Unlike `fminf`, these keep a NaN.
    DG_DEVICE static float at_most(float x, float limit) {
        asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
        return x;
    }

    DG_DEVICE static float clip(float x, float limit) {
        asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
        return x;
    }

    DG_DEVICE static float fast_tanh(float x) {
        asm("tanh.approx.f32 %0, %0;" : "+f"(x));
        return x;
    }
};

}  // namespace deep_gemm
