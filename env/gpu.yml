# The lab with CuPy and NCCL. From the checkout: conda env create -f env/gpu.yml
# Set cuda-version to no more than what nvidia-smi shows.
name: labkit-gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cuda-version=13.0
  - cupy>=14
  - nccl
  - nvidia-ml-py
  - pip
  - pip:
      - -e ..
