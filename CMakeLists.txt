cmake_minimum_required(VERSION 3.18)
project(torchnorm_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The CPU dropout mask. Python loads it through ctypes; it links against nothing of PyTorch's.
add_library(dropout_mask MODULE torchnorm_ops/csrc/dropout_mask.cpp)
set_target_properties(dropout_mask PROPERTIES PREFIX lib CXX_VISIBILITY_PRESET hidden)
target_compile_options(dropout_mask PRIVATE $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O3 -fopenmp-simd>)
install(TARGETS dropout_mask LIBRARY DESTINATION .)

# The C++ serving example. It links libtorch directly, since PyTorch's own CMake package would demand
# a CUDA toolkit whenever the wheel is a CUDA build.
set(TORCH_ROOT "" CACHE PATH "The torch package's folder, or libtorch's. Setting it adds the `serve` target.")
if(TORCH_ROOT)
  add_executable(serve examples/recommender/serve.cpp)
  target_compile_features(serve PRIVATE cxx_std_20)
  target_include_directories(serve SYSTEM PRIVATE ${TORCH_ROOT}/include)
  target_link_directories(serve PRIVATE ${TORCH_ROOT}/lib)
  # libtorch has no symbols of its own, but it loads the CUDA backend where there is one.
  target_link_libraries(serve PRIVATE -Wl,--no-as-needed torch torch_cpu c10)
endif()
