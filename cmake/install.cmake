# The package that find_package(spconv) finds: the static library and its public headers.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/spconv)
install(TARGETS spconv EXPORT spconvTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/spconv TYPE INCLUDE)
install(EXPORT spconvTargets NAMESPACE spconv:: DESTINATION ${package_dir})

configure_package_config_file(cmake/spconvConfig.cmake.in package/spconvConfig.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(package/spconvConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
