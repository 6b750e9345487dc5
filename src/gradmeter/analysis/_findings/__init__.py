"""The detectors: a module for each kind of finding, behind `diagnosis.Diagnosis`."""
