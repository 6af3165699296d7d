# conda env create -f environment.yml && conda activate labkit && labkit lab
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cloudpickle>=3
  - distributed>=2026.7
  - greenlet>=3.1
  - ipywidgets>=8.1
  - jupyterlab>=4.4
  - matplotlib-base>=3.10
  - msgpack-python>=1.1
  - numpy>=2.1
  - pandas>=2.2
  - pillow>=11
  - psutil>=6
  - pydantic>=2.10
  - safetensors>=0.5
  - threadpoolctl>=3.5
  - tqdm>=4.67
  - pip
  - pip:
      - -e .
