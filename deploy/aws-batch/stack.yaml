AWSTemplateFormatVersion: "2010-09-09"
Description: The AWS Batch job definition of megamorph, with a role that reaches one bucket.

Parameters:
  Image:
    Type: String
    Description: The image built from deploy/Dockerfile, in a registry that Batch can read.
  Bucket:
    Type: String
    Description: The bucket that holds the scans and the study.

Resources:
  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: ecs-tasks.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: study
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  JobDefinition:
    Type: AWS::Batch::JobDefinition
    Properties:
      JobDefinitionName: megamorph
      Type: container
      RetryStrategy:
        Attempts: 5
        EvaluateOnExit:
          - {OnStatusReason: "Host EC2*", Action: RETRY}
          - {OnReason: "*", Action: EXIT}
      ContainerProperties:
        Image: {Ref: Image}
        Command: [megamorph, --help]
        JobRoleArn: {"Fn::GetAtt": [JobRole, Arn]}
        Environment:
          - {Name: AWS_REGION, Value: {Ref: "AWS::Region"}}
        ResourceRequirements:
          - {Type: VCPU, Value: "1"}
          - {Type: MEMORY, Value: "3072"}
