"""What the GEMM tests share: tensors in awkward layouts, seeded problems, and a checker that says where it hurts."""
