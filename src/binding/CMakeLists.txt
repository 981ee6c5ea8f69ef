find_package(Python COMPONENTS Interpreter REQUIRED)
# `-m` spares the import of PyTorch that tvm_ffi otherwise makes.
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(warploom_binding MODULE ${sources})
target_link_libraries(warploom_binding PRIVATE warploom_objects tvm_ffi::header tvm_ffi::shared)
target_link_options(warploom_binding PRIVATE LINKER:--no-undefined)
# Importing tvm_ffi loads its library, so no path to it is kept and the binary can move.
set_target_properties(warploom_binding PROPERTIES SKIP_BUILD_RPATH ON)

if(SKBUILD)
  install(TARGETS warploom_binding DESTINATION warploom/lib)
else()
  set(WARPLOOM_PACKAGE_DIR ${PROJECT_SOURCE_DIR}/python/warploom CACHE PATH
    "The Python package that gets the binding")
  set_target_properties(warploom_binding PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${WARPLOOM_PACKAGE_DIR}/lib)
endif()
