need_debian java openjdk-17-jre-headless
need_conda opensearch=2.19.1
