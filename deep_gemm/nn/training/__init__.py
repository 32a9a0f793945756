"""The steps that train experts. `nn/experts.py` checks what a user gives, and these trust it and each other."""
