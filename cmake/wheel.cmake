# A wheel has spconv/libspconv.so, and spconv/_bindings/VERSION/_C.so for each PyTorch.

# The core exports its functions, but calls and inlines them as a static library would.
set_target_properties(spconv PROPERTIES CXX_VISIBILITY_PRESET default CUDA_VISIBILITY_PRESET default
                                        VISIBILITY_INLINES_HIDDEN ON SKIP_BUILD_RPATH ON)
target_compile_options(spconv PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>-fno-semantic-interposition)
target_link_options(spconv PRIVATE LINKER:-Bsymbolic,--no-undefined,--strip-all)

target_compile_options(spconv PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  target_compile_options(spconv PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>)
endif()

set_target_properties(_C PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/../..)
target_link_options(_C PRIVATE LINKER:--strip-all)
