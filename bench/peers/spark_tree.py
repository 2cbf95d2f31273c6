"""Fits Spark MLlib's deepest tree to an SWF file in the second paper's set-up. It needs pyspark, and not confssl."""

import sys

from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import DecisionTreeRegressor
from pyspark.sql import SparkSession

FIELDS, TARGET = [f"f{number}" for number in range(1, 19)], "f5"


def main(path: str, last_training_job: int) -> None:
    settings = {
        "driver.memory": "8g",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "ui.enabled": False,
    }
    builder = SparkSession.builder.master("local[2]").config(
        map={f"spark.{key}": value for key, value in settings.items()}
    )
    jobs = builder.getOrCreate().read.csv(path, ", ".join(f"{field} double" for field in FIELDS), " ", comment=";")
    features = VectorAssembler(inputCols=[field for field in FIELDS if field != TARGET], outputCol="features")
    # With the cache, Spark's several passes parse the file only once.
    training = features.transform(jobs.where(f"f1 <= {last_training_job}")).select("features", TARGET).cache()
    print(DecisionTreeRegressor(labelCol=TARGET, maxDepth=30).fit(training).numNodes, "nodes")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
